from tests.passes.stock.loop_helpers import remarks_when_right


def test_names_that_each_use_the_last_twice_are_not_written_out():
    steps = [f"v{n + 1}: T.let = v{n} ^ (v{n} >> {n % 3 + 1})" for n in range(48)]
    staging = ['held = T.alloc_buffer((16,), "int32", scope="local")', "for j in range(16):", "    held[j] = X[t, j]"]
    assert not remarks_when_right("\n".join([*staging, "v0: T.let = X[t, 0]", *steps, "Y[t, 0] = held[v48 % 16]"]))
