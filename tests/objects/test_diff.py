"""A workspace's patch has a limit only without a store."""

import pytest

from farhand import RequestRefused


def test_without_a_store_a_large_diff_is_refused_by_its_sizes(cluster):
    cluster.worker()
    # Git would need minutes to read it.
    space = cluster.fleet.workspace("big", setup="true")
    space.run("truncate -s 100G model.bin; echo hi >note", check=True)
    with pytest.raises(RequestRefused, match=r"the largest are 'model.bin' \(100 GiB\), 'note'"):
        space.diff()
    space.run("truncate -s 2M model.bin; seq 99999 >numbers", check=True)
    small = {"FARHAND_MAX_COLLECT": "600k"}
    assert b"+hi" in cluster.cli("diff", "big", "note", env=small).stdout
    assert b"are 'numbers'" in cluster.cli("diff", "big", "numbers", env=small).stderr


@pytest.mark.slow
def test_with_a_store_a_diff_may_pass_the_default_limit(cluster, folder_store, tmp_path):
    cluster.worker()
    space = cluster.fleet.workspace("big", setup="true")
    space.run("yes $(seq 300) | head -c 300M >large", check=True)
    with (tmp_path / "patch").open("wb") as patch:
        assert cluster.cli("diff", "big", stdout=patch).returncode == 0
    assert (tmp_path / "patch").stat().st_size > 300 << 20
