# What `torchbandit run` plays with no arguments: ten logistic arms whose weights take a random walk.
rounds: 2000
replicas: 32

env:
  class_path: DriftingBandit
  init_args:
    num_arms: 10
    dim: 10
    dynamics: &drift {class_path: RandomWalk, init_args: {variance: 0.01}}

agents:
  default:  # Finds the drift rate by itself.
    filter: AdaptiveFilter
  known-drift:
    filter: {class_path: MomentFilter, init_args: {dynamics: *drift}}
  laplace-thompson:  # Knows the drift too, but plain Thompson sampling explores too much.
    filter: {class_path: LaplaceFilter, init_args: {dynamics: *drift}}
    policy: ThompsonSampling
  static:  # Assumes that nothing drifts.
    filter: MomentFilter
