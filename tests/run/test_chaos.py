from chaos import FAULTS, chaos


def test_runs_and_their_mirrors_survive_a_fault_of_each_kind(bucket):
    dealt, _ = chaos(len(FAULTS), 1, bucket)
    assert len(+dealt) >= len(FAULTS) - 1
