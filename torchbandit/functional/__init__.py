"""The maths, as functions of tensors. Eager, compiled and autograd calls all run these same functions.

Replicas lie on the **last** axes here, written `*batch`. That lets the compiler put one replica in each SIMD lane,
and lets a setting of shape `batch_shape` broadcast with no reshaping. `A` counts arms, `d` features, `C` the
activations of one arm (1 unless rewards are categorical), `D = C·d` its weights and `N` particles.
"""
