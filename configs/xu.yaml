# The non-stationary data of Xu et al., from standard normal weights, with the agents of their Figures 8 to 10.
rounds: 5000
replicas: 32

env:
  class_path: DriftingBandit
  init_args:
    num_arms: 10
    dim: 10
    dynamics:
      class_path: RandomWalk
      init_args:
        # The paper's 0.1 / t of a covariance that compounds from 0.001, in its limiting form.
        variance: {class_path: PowerSchedule, init_args: {eta: 1.05e-4, p: 0.9}}

agents:
  thompson:
    filter: &discounted
      class_path: LaplaceFilter
      init_args:
        solver: explicit
        dynamics:
          class_path: Discount
          init_args: {bounded: false, rate: {class_path: PowerSchedule, init_args: {eta: 0.01, p: 1}}}
    policy: ThompsonSampling
  ucb1:
    filter: *discounted
    policy: UCB1
  epsilon-greedy:
    filter: *discounted
    policy: {class_path: EpsilonGreedy, init_args: {epsilon: 0.1}}
  thompson-static:
    filter: {class_path: LaplaceFilter, init_args: {solver: explicit}}
    policy: ThompsonSampling
