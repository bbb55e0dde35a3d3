from chaos import FAULTS, chaos


def test_runs_survive_a_few_faults_of_each_kind():
    dealt, _ = chaos(faults=10, seed=1)
    assert set(+dealt) == set(FAULTS)
