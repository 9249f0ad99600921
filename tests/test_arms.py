"""Arms that come and go, and arms that share their weights."""

import pytest
import torch
from samples import FILTERS, assert_equal, double, normal, random_log
from scipy import stats
from torch.testing import assert_close

import torchbandit as tb

every_filter = pytest.mark.parametrize("kind", FILTERS)


def live_agent(kind, arms=3, **kwargs):
    dynamics = None if kind == "adaptive" else tb.RandomWalk(0.01)
    agent = tb.Agent(FILTERS[kind](arms, 2, dynamics=dynamics, batch_shape=(4,), prior_mean=0.5, **kwargs), seed=0)
    return agent if kwargs else trained_agent(agent)


def trained_agent(agent):
    agent.update(*random_log(agent.filter, 10))
    return agent


def chosen(agent, **kwargs):
    return agent.select(normal(300, 4, 2), **kwargs).unique().tolist()


@every_filter
def test_a_new_arm_starts_from_the_prior_and_leaves_the_others_alone(kind):
    agent = live_agent(kind)
    belief, before = agent.filter, (agent.filter.mean, agent.filter.covariance, agent.counts)
    assert agent.add_arms(2).tolist() == [3, 4]
    assert_equal((belief.mean[:, :3], belief.covariance[:, :3], agent.counts[:, :3]), before)
    assert_close(belief.mean[:, 3:].double(), torch.full((4, 2, 2), 0.5).double())
    assert_close(belief.covariance[:, 3:].double(), torch.eye(2).double().expand(4, 2, 2, 2))
    assert chosen(agent) == [0, 1, 2, 3, 4]
    agent.update(torch.ones(4, 2), [4] * 4, [1] * 4)
    assert (belief.mean[:, 4] > belief.mean[:, 3]).all()


@every_filter
def test_a_removed_arm_is_never_chosen_and_the_rest_keep_their_numbers(kind):
    agent = live_agent(kind)
    agent.remove_arms(1)
    assert chosen(agent) == chosen(agent, mask=[True] * 3) == chosen(agent, top_k=2) == [0, 2]
    assert (agent.probabilities(normal(4, 2), samples=100)[:, 1] == 0).all()
    agent.update(torch.ones(4, 2), [1] * 4, [1] * 4, dt=0)
    assert agent.add_arms().tolist() == [3]
    mean, counts = agent.filter.mean, agent.counts
    assert agent.compact().tolist() == [0, 2, 3]
    assert_equal((agent.filter.mean, agent.counts), (mean[:, [0, 2, 3]], counts[:, [0, 2, 3]]))
    assert chosen(trained_agent(agent)) == [0, 1, 2]


@every_filter
@pytest.mark.parametrize("arms", [1, 4, 9])
def test_a_checkpoint_loads_whatever_its_arm_count(kind, arms):
    agent, loaded = live_agent(kind), live_agent(kind, arms)
    agent.add_arms()
    agent.remove_arms([0])
    loaded.load_state_dict(agent.state_dict())
    assert loaded.filter.num_arms == 4
    assert_equal(*((trained_agent(each).select(normal(20, 4, 2)), each.filter.mean) for each in (loaded, agent)))


@pytest.mark.parametrize(
    "setting", [{"prior_mean": normal(3, 2)}, {"dynamics": tb.LinearDynamics(normal(3, 2, 2), torch.eye(2))}]
)
def test_arms_with_settings_of_their_own_cannot_change(setting):
    agent = tb.Agent(tb.LaplaceFilter(3, 2, **setting))
    with pytest.raises(ValueError, match="a setting for each arm"):
        agent.add_arms()
    assert agent.filter.num_arms == len(agent.counts) == 3


@every_filter
def test_shared_weights_are_one_filter_over_the_products_of_the_features(kind):
    shared, single = live_agent(kind, arm_dim=3).filter, live_agent(kind).filter
    single = FILTERS[kind](
        1, 6, dynamics=None if kind == "adaptive" else single.dynamics, batch_shape=(4,), prior_mean=0.5
    )
    (context, action, reward), arms = random_log(shared, 12), normal(12, 4, 3, 3)
    products = (context[..., None, :, None] * arms.unsqueeze(-2)).flatten(-2)
    played = products.take_along_dim(action[..., None, None], -2).squeeze(-2)
    close = {"rtol": 1e-4, "atol": 1e-4}
    assert_close(
        shared.update(context, action, reward, arm_features=arms), single.update(played, 0 * action, reward), **close
    )
    ours = shared.posterior(context, arm_features=arms)
    theirs = [single.posterior(products[:, :, arm]) for arm in range(3)]
    for read in lambda x: x.mean, lambda x: x.stddev, lambda x: x.quantile(0.8), lambda x: x.estimate:
        assert_close(read(ours), torch.cat([read(x) for x in theirs], -1), **close)


@every_filter
@pytest.mark.parametrize("likelihood", [tb.Normal(), tb.Softmax(3)], ids=type)
def test_one_draw_of_shared_weights_serves_all_arms(kind, likelihood):
    belief = FILTERS[kind](3, 2, arm_dim=2, likelihood=likelihood)
    belief.update(*random_log(belief, 4), arm_features=normal(3, 2))
    posterior = belief.posterior([1.0, -1.0], arm_features=[[1.0, 0.5], [1.0, 0.5], [0.0, 1.0]])
    draws = posterior.sample((5000,), noise=tb.Noise.seeded(0))
    assert_close(draws[:, 0], draws[:, 1])
    assert_close((draws.mean(0), draws.std(0)), (posterior.mean, posterior.stddev), rtol=0.1, atol=0.1)


@pytest.mark.parametrize("kind", [tb.MomentFilter, tb.AdaptiveFilter])
def test_a_draw_of_wide_shared_weights_has_the_activations_covariance(kind):
    belief = kind(3, 1, arm_dim=70, likelihood=tb.Normal(), prior_variance=2.0, batch_shape=(2,))
    belief.update(*random_log(belief, 30), arm_features=normal(30, 2, 3, 70))
    arms = normal(2, 3, 70, seed=1).cumsum(1)
    draws = belief.posterior(torch.ones(2, 1), arm_features=arms).sample((20_000,), noise=tb.Noise.seeded(0))
    expected = arms @ belief.covariance[:, 0] @ arms.mT
    assert_close(torch.stack([x.T.cov() for x in draws.unbind(1)]), expected, rtol=0.08, atol=0)


def test_probabilities_with_shared_weights_allow_for_the_arms_correlation():
    belief = tb.LaplaceFilter(2, 1, arm_dim=2, prior_mean=[0.0, 1.0])
    agent, arms = tb.Agent(belief, tb.ThompsonSampling(), seed=0), double([[5.0, 0.0], [5.0, 0.1]])
    expected = pytest.approx(stats.norm.cdf(1), abs=0.005)  # Independent draws would give about a half.
    assert agent.probabilities([1.0], arm_features=arms)[1].item() == expected
    assert agent.select(torch.ones(200_000, 1), arm_features=arms).double().mean().item() == expected


def test_a_new_item_starts_from_what_similar_items_taught():
    agent = tb.Agent(tb.LaplaceFilter(2, 1, arm_dim=2), seed=0)
    action = torch.arange(60) % 2
    agent.update(torch.ones(60, 1), action, action, arm_features=torch.eye(2))
    agent.add_arms(2)
    items = [[1.0, 0.0], [0.0, 1.0], [0.9, 0.1], [0.1, 0.9]]
    mean = agent.filter.posterior([1.0], arm_features=items).mean
    assert mean[2] < 0.2 < 0.8 < mean[3]
    loaded = tb.Agent(tb.LaplaceFilter(2, 1, arm_dim=2))
    loaded.load_state_dict(agent.state_dict())
    assert loaded.select([1.0], [True, False, True, True], arm_features=items) == 3
