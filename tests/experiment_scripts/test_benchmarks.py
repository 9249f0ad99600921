"""The comparisons run at a tiny size. Nothing here depends on how long they take."""

import re

import pytest

from experiments.benchmarks.__main__ import main
from experiments.studies import default_policy


def test_the_table_of_policies(capsys):
    default_policy.main(["--problems", "coins", "rare", "--rounds", "3", "--replicas", "2"])
    assert capsys.readouterr().out.count("±") == 2 * (len(default_policy.AGENTS))


def test_the_benchmarks_that_need_no_peer(capsys):
    main(["surface", "scaling", "lightning_overhead", "evaluation", "--quick"])
    rows = r"LaplaceFilter( +[\d,.]+){6}", r"loop, arms .* 1\.0×"
    rows += r"10 rounds( +[\d.]+){3}", r"10 features( +[\d.]+){2}"
    assert re.search("\n.*".join(rows), capsys.readouterr().out, re.DOTALL)


def test_the_peers_learn():
    for library in "bayesianbandits", "vowpalwabbit", "gittins":
        pytest.importorskip(library)
    from experiments.studies import peers

    for build in peers.BayesianBandits, peers.VowpalWabbit, peers.VowpalWabbitFeatures, peers.Gittins:
        peer = build(2)
        actions = peers.play(peer, [peer.prepare([1.0, 0.5])] * 300, [[0.0, 1.0]] * 300)
        assert sum(actions[-100:]) > 70, build
