"""Changes that a layer could miss, since they leave a file's own stamp as it was."""

import os
import subprocess

import pytest

from farhand_worker.workspaces.checkpoints.packing import Packer
from tests.support.namespaces import needs
from tests.workspaces.layers_support import Folders, OverImage, assert_restores


@pytest.fixture
def source(tmp_path):
    return Folders(tmp_path / "source")


@pytest.fixture
def copy(tmp_path):
    return Folders(tmp_path / "copy")


@pytest.mark.parametrize(
    "scripts",
    [
        pytest.param(["mkdir a; echo x > a/one; ln a/one two", "mv a b"], id="renamed hard link"),
        pytest.param(["mkfifo a; ln a b; ln -s x c; ln -P c d"], id="linked pipe and link"),
        pytest.param(["true", "chmod 711 ../../home ../../tmp"], id="mode of HOME"),
    ],
)
def test_change_is_kept(source, copy, scripts):
    for script in scripts:
        subprocess.run(["sh", "-ec", script], cwd=source.home.files, check=True)
        source.save()
    assert_restores(source, copy)


def test_file_whose_folder_is_away_while_it_is_packed_is_in_the_next_layer(source, copy):
    (folder := source.home.files / "folder").mkdir()
    (folder / "file").write_text("mine")
    pack = Packer.pack

    def pack_while_away(*arguments):
        os.rename(folder, away := folder.with_name("away"))
        packed = pack(*arguments)
        os.rename(away, folder)
        return packed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Packer, "pack", pack_while_away)
        source.save()
    source.save()
    assert_restores(source, copy)


@needs()
def test_folder_of_an_image_that_is_made_again_keeps_what_is_moved_back(tmp_path):
    (image := tmp_path / "image").joinpath("data/a").mkdir(parents=True)
    source = OverImage(tmp_path / "source", image)
    for script in ("mkdir a/b; echo x > a/b/c", "mv a/b .; rm -r a; mkdir a; mv b a"):
        source.run("sh", "-ec", f"cd data; {script}")
        source.save()
    assert_restores(source, OverImage(tmp_path / "copy", image))


@needs()
def test_deletion_over_an_image_is_stored_when_nothing_else_fits(tmp_path):
    (image := tmp_path / "image").joinpath("data/a").mkdir(parents=True)
    (source := OverImage(tmp_path / "source", image)).run("sh", "-c", "rmdir data/a; echo > data/b")
    source.save(room=(100_000, 0))
    (copy := OverImage(tmp_path / "copy", image)).catch_up(source.layers[:1])
    assert copy.run("ls", "data") == ""
