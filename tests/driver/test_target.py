import pytest
import tvm

import tirlower
from tirlower.driver.target import parse_target


@pytest.mark.parametrize(
    "target",
    [
        "cuda -arch=sm_90a",
        "  CUDA   -ARCH = SM_90A ",
        "cuda\t--arch sm_90a",
        "cuda-arch=sm90a",
        "cuda, arch=compute_90a",
        "cuda -arch=sm_90",
        "cuda",
        '{"kind": "cuda", "arch": "sm_90a"}',
        {"Kind": "CUDA", "arch": " SM_90a"},
        tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}, host="llvm"),
    ],
    ids=str,
)
def test_every_spelling_gives_the_same_target(target):
    assert str(parse_target(target)) == str(tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}, host="llvm"))


def test_other_options_and_tags_are_kept():
    assert parse_target("cuda -arch=sm_90a -max-num-threads=512").attrs["max_num_threads"] == 512
    assert parse_target("nvidia/nvidia-h100").attrs["registers_per_block"] == 65536


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("", "kind is ''"),
        ("llvm", "kind is 'llvm'"),
        ("cdua -arch=sm_90a", "kind is 'cdua'"),
        ("cuda -arch=sm_80", "architecture is 'sm_80'"),
        ("cuda -arch=sm_100a", "architecture is 'sm_100a'"),
        ("cuda -arch=", "Cannot read '-arch='"),
        ("cuda sm_90a", "Cannot read 'sm_90a'"),
        ("cuda -arch=sm_90a -arch=sm_80", "arch twice"),
        ("cuda -arhc=sm_90a", "arhc"),
        ('{"kind": "cuda"', "Cannot read the target"),
        ("nvidia/nothing", "Cannot read the target"),
        (None, "not NoneType"),
    ],
)
def test_a_bad_target_gets_its_cause_and_a_remedy(target, cause):
    with pytest.raises(tirlower.TargetError, match=f'(?s){cause}.*target="cuda -arch=sm_90a"'):
        parse_target(target)
