"""Placement, on meta tensors, which refuse to be read or mixed with the CPU's. test_cuda.py has a real GPU."""

import copy
from unittest.mock import MagicMock, patch

import pytest
import torch
from cases import SOME_CASES, build, make_log
from samples import random_log
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import torchbandit as tb
from torchbandit.compiling.replay import Replay

BATCH = {"batch_shape": (4,)}
ROWS = torch.ones(9, 2), torch.arange(9) % 2
ENVIRONMENTS = {
    "drifting": lambda **kwargs: tb.envs.DriftingBandit(2, 2, dynamics=tb.MeanReverting(9.0), contexts=1.0, **kwargs),
    "switching": lambda **kwargs: tb.envs.SwitchingBandit(2, 2, **kwargs),
    "table": lambda **kwargs: tb.envs.TableBandit(*ROWS, **kwargs),
    "mushroom": lambda **kwargs: tb.envs.MushroomBandit(*ROWS, **kwargs),
}
POLICIES = [tb.ThompsonSampling(), tb.BayesUCB(), tb.BayesUCB(tail=tb.PowerSchedule(1, 1)), tb.UCB1()]
POLICIES += [tb.MomentUCB(), tb.EpsilonGreedy(), tb.Uniform()]


def devices(*modules):
    return {x.device.type for module in modules for x in (*module.buffers(), *module.parameters())}


@pytest.mark.parametrize("build", ENVIRONMENTS.values(), ids=ENVIRONMENTS)
@pytest.mark.parametrize("moved", [False, True], ids=["built there", "moved"])
def test_environments_draw_on_their_device(build, moved):
    env = build(**BATCH).to("meta") if moved else build(device="meta", **BATCH)
    assert devices(env) == {x.device.type for x in env() if x is not None} == {"meta"}


@pytest.mark.parametrize("policy", POLICIES, ids=lambda policy: type(policy).__name__)
@pytest.mark.parametrize("kind", [tb.AdaptiveFilter, tb.ParticleFilter])
def test_policies_encoders_and_delays_read_nothing_back(policy, kind):
    belief = kind(2, 3, device="meta", validate_args=False, **BATCH)
    agent = tb.Agent(belief, copy.deepcopy(policy), torch.nn.Linear(2, 3))
    env = ENVIRONMENTS["switching"](device="meta", **BATCH)
    result = tb.simulate(agent, env, 2, compile=False, delay=1, keep_contexts=True)
    assert devices(agent, env) == {x.device.type for x in result if x is not None} == {"meta"}


class RoundedProducts(TorchDispatchMode):
    """What TF32 does on a GPU: while it is allowed, the inputs of a matrix product keep 10 bits."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "mm" in operator.__name__ and torch.backends.cuda.matmul.fp32_precision == "tf32":
            args = [(x.view(torch.int32) & -8192).view(torch.float32) if torch.is_tensor(x) else x for x in args]
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("newer_setting", [False, True])
def test_tf32_reaches_no_filter_forwards_or_backwards(newer_setting):
    def results():
        belief = tb.MomentFilter(2, 20, likelihood=tb.Normal(0.01), dtype=torch.float32)
        context, *rest = random_log(belief, 70)
        with RoundedProducts():
            gradient = torch.autograd.grad(belief(context.requires_grad_(), *rest).sum(), context)
            return gradient, belief.update(context, *rest), belief.posterior(context).stddev

    expected, backend = results(), torch.backends.cuda.matmul
    setattr(backend, "fp32_precision", "tf32") if newer_setting else torch.set_float32_matmul_precision("high")
    try:
        assert_close(results(), expected, rtol=0, atol=0)
        assert backend.fp32_precision == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("case", [SOME_CASES[3], SOME_CASES[4], ("moment", "softmax", "walk")], ids="-".join)
def test_another_default_device_leaves_cpu_modules_alone(case):
    def results():
        agent = tb.Agent(build(case, device="cpu"), seed=0)
        env = tb.envs.DriftingBandit(3, 2, device="cpu", seed=0, **BATCH)
        return agent.update(*log), tb.simulate(agent, env, 2).action, agent.probabilities(log[0][0], samples=8)

    log = make_log(build(case))
    expected = results()
    with torch.device("meta"):
        found = results()
    assert_close(found, expected)


@pytest.mark.parametrize("kind", [tb.MomentFilter, tb.envs.DriftingBandit])
def test_mps_is_refused_by_name(kind):
    with pytest.raises(ValueError, match="mps, which has no float64"):
        kind(2, 2, device="mps")


@pytest.mark.parametrize("fails", [False, True])
def test_a_capture_uses_a_stream_of_its_own_device_and_may_fail(fails, recwarn):
    total, cuda = torch.zeros(()), MagicMock()
    cuda.graph.side_effect = RuntimeError("not capturable") if fails else None
    replay = Replay(lambda tensors: [tensors[0].add_(1) + 0], [total])
    with patch.object(torch, "cuda", cuda):
        replay.calls = replay._capture()
    cuda.Stream.assert_called_once_with(total.device)
    assert cuda.graph.call_args.kwargs["stream"] is cuda.Stream.return_value
    if fails:
        assert replay(2)[0] == 3 and "not capturable" in str(recwarn.pop().message)
    else:
        assert replay.calls == [cuda.CUDAGraph.return_value.replay]
