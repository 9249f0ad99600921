"""Lightning loops, TensorBoard and plots."""
