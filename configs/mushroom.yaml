# Eating pays +5, or +5 or -35 at even odds if the mushroom is poisonous. Passing pays 0.
# torchbandit run configs/mushroom.yaml --data mushroom.csv --label 0
# The classes must sort as edible, then poisonous, as the UCI file's "e" and "p" do.
# With --encoder mlp, widen the prior: --agents.default.filter.prior_variance 10000. docs/real-data.md says why.
shuffle: true
env: MushroomBandit

agents:
  default:
    filter:
      class_path: AdaptiveFilter
      init_args:
        likelihood: {class_path: Normal, init_args: {variance: 100}}
        prior_variance: 25
