import pytest

PLAIN = "plan matmul 512 256 128 --dtype bfloat16 --layout NN --config 'tile=128x64x64 stages=3'"


@pytest.mark.parametrize(
    ("usual", "typed"),
    [
        ("plan matmul", "PLAN MatMul"),
        ("matmul 512 256 128", "'matmul  512 256\u00a0128 '"),
        ("512 256 128", "512x256x128"),
        ("512 256 128", "512 X 256 \u00d7 128"),
        ("512 256 128", "512,256,128"),
        ("512 256 128", "'(512, 256, 128)'"),
        ("--dtype bfloat16", "--dtype bf16"),
        ("--dtype bfloat16", "--DTYPE=' BF16 '"),
        ("--dtype bfloat16", "--dtype torch.bfloat16 --out_dtype Bf16"),
        ("--layout NN", "--layout nn"),
        ("'tile=128x64x64 stages=3'", "' Tile = 128 X 64 x 64,  STAGES: 3'"),
        ("'tile=128x64x64 stages=3'", "tile=128x64x64 --config stages=3"),
        ("'tile=128x64x64 stages=3'", """'{"tile": "128x64x64", "num_stages": 3}'"""),
        ("--layout NN", "--layout NN --target ' CUDA  -arch = SM_90A'"),
    ],
)
def test_other_spellings_give_the_same_plan(data, usual, typed):
    assert usual in PLAIN
    plan = data(PLAIN.replace(usual, typed))
    assert plan == data(PLAIN)
    assert plan["plans"][0]["config"].startswith("tile=128x64x64 ")
    assert "stages=3" in plan["plans"][0]["config"]
    assert "(512, 256, 128)" in plan["plans"][0]["reasons"][0]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("plan matmul 1,280 512", "'1,280' has a comma"),
        ("plan matmul 1,024,512", "has a comma"),
        ("plan matmul 4k 64 64", "'4k' is not a whole number"),
        ("plan matmul 64 M 64", "'m' is not a whole number"),
        ("plan matmul 64 64", "Three sizes are needed, and 2"),
        ("plan matmul 9999999999 64 64", "2**31"),
        ("plan matmull 64 64 64", "Did you mean matmul?"),
        ("plan ''", "Cannot tell what"),
        ("plan grouped-gemm M 64 64", "GROUPS must be a number"),
        ("plan matmul 64 64 64 --mode masked", "--mode does not apply to matmul"),
        ("plan matmul 64 64 64 --dtype int16", "dtype='int16' is not supported"),
        ("plan matmul 64 64 64 --config stagse=3", "Did you mean stages?"),
        ("plan matmul 64 64 64 --config tile=64x64 stages=3", "Put the whole config in quotes"),
        ("plan matmul 64 64 64 --target cuda -arch=sm_90a", None),
        ("plan matmul 64 64 64 --target 'cuda -arch=sm_70'", "builds for sm_80"),
        ("build matmul 64 64 64 --without TreadSync", "Did you mean ThreadSync?"),
        ("build missing.py:make", "no file missing.py"),
        ("build missing.json", "Cannot read missing.json"),
        ("check matmul 64 64 64 --pipeline tvm", "tile schedule"),
        ("check matmul 64 64 64 --size M", "Cannot read 'M' as a size"),
    ],
)
def test_mistake_is_named(run, line, cause):
    result = run(line, status=1 if cause else 2)
    assert (cause or "No such option") in result.stderr
    assert not result.stdout
