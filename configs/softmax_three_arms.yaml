# Scenario F of Urteaga and Wiggins: three arms, whose rewards are categories that pay 0, 1 or 2.
rounds: 1500
replicas: 8

env:
  class_path: DriftingBandit
  init_args:
    num_arms: 3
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
          - [[0.9, 0.1], [0.1, 0.9]]
        covariance: [[0.01, 0], [0, 0.01]]

agents:
  particles-known:
    filter: {class_path: ParticleFilter, init_args: {num_particles: 2000, dynamics: *known}}
    policy: ThompsonSampling
  particles-unknown:
    filter: {class_path: ParticleFilter, init_args: {num_particles: 2000, dynamics: UnknownLinearDynamics}}
    policy: ThompsonSampling
  gaussian-known:
    filter: {class_path: LaplaceFilter, init_args: {dynamics: *known}}
    policy: BayesUCB
