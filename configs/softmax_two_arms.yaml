# Scenario E of Urteaga and Wiggins, with the four agents of their Figure 1. Rewards are categories that pay 0, 1 or 2.
rounds: 1500
replicas: 16

env:
  class_path: DriftingBandit
  init_args:
    num_arms: 2
    dim: 2
    contexts: 1.0
    start: 0.0
    likelihood: {class_path: Softmax, init_args: {num_categories: 3}}
    dynamics: &known
      class_path: LinearDynamics
      init_args:
        transition:  # One matrix for each arm.
          - [[0.9, -0.1], [-0.1, 0.9]]
          - [[0.9, 0.1], [0.1, 0.9]]
        covariance: [[0.01, 0], [0, 0.01]]

agents:
  thompson-known:
    filter: &knowing {class_path: ParticleFilter, init_args: {num_particles: 2000, dynamics: *known}}
    policy: ThompsonSampling
  thompson-unknown:
    filter: &learning {class_path: ParticleFilter, init_args: {num_particles: 2000, dynamics: UnknownLinearDynamics}}
    policy: ThompsonSampling
  ucb-known:
    filter: *knowing
    policy: &ucb {class_path: BayesUCB, init_args: {tail: {class_path: PowerSchedule, init_args: {eta: 1, p: 1}}}}
  ucb-unknown:
    filter: *learning
    policy: *ucb
