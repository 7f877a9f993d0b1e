"""Patterns enter a link to a folder where bash does, but never leave the tree."""

import os
import subprocess

import pytest

from farhand.submission.tree import list_members
from farhand_worker.files.matching import select_files
from tests.batches.test_files import files_in, write
from tests.support.cluster import also_sandboxed


@pytest.fixture
def tree(tmp_path):
    write(tree := tmp_path / "tree", {"runs/1/a.xml": "1", "runs/1/d/b.xml": "b", "runs/log": ""})
    (tree / "latest").symlink_to("runs/1")
    (tree / "chain").symlink_to(tree / "latest")
    (tree / "runs/1/loop").symlink_to(".")
    return tree


@pytest.mark.parametrize(
    "pattern",
    [
        *("latest/*.xml", "*/a.xml", "**/*.xml", "latest/**/*.xml", "latest/", "latest/d", "l*/"),
        *("latest/**", "chain/loop/d/*"),
    ],
)
def test_as_in_bash(tree, pattern):
    bash = ["bash", "-O", "globstar", "-c", f"find {pattern} -type f"]
    found = set(map(os.path.normpath, subprocess.check_output(bash, cwd=tree, text=True).split()))
    assert {each.name for each in select_files(tree, None, [pattern]).members} == found != set()


def test_parent_of_a_link_is_that_of_its_folder(tree):
    assert [each.name for each in select_files(tree, None, ["latest/../l*"]).members] == [
        "runs/log"
    ]


@also_sandboxed
def test_they_come_back_under_the_name_that_was_asked_for(fleet, tree, tmp_path):
    fleet.run(
        "true", sync=tree, collect=["latest/**/*.xml", "!latest/{d,loop}"], out=tmp_path / "out"
    )
    assert files_in(tmp_path / "out") == {"latest/a.xml": "1"}


def test_in_the_synced_folder_they_go_where_the_jobs_link_leads(fleet, tree):
    command = "mkdir runs/2; printf 2 > runs/2/a.xml; ln -sfn runs/2 latest"
    job = fleet.submit(command, sync=tree, collect="latest/*.xml")
    job.wait()
    assert job.get(tree) == job.get(tree) == [tree / "runs/2/a.xml"]
    assert [(tree / name / "a.xml").read_text() for name in ("latest", "runs/1")] == ["2", "1"]


def test_needs_brings_them_over_a_tree_with_that_link(fleet, tree):
    parent = fleet.submit("printf new > latest/a.xml", sync=tree, collect="latest/*.xml")
    assert fleet.run("cat latest/a.xml", sync=tree, needs=parent).stdout == b"new"


def test_link_out_of_the_tree_is_not_entered(tree, tmp_path):
    (tree / "away").symlink_to(write(tmp_path / "outside", {"secret": ""}))
    (tree / "up").symlink_to("..")
    chosen = select_files(tree, None, ["away/*", "away/", "up/*/secret", "latest/../../../*/*"])
    assert chosen.members == []
    assert "did not enter 'away', which is a link out of the tree" in chosen.warnings


def test_exclude_through_a_link_keeps_the_file_back(tree):
    names = {each.name for each in list_members(str(tree), exclude=["latest/*.xml"])}
    assert ("runs/1/a.xml" in names, "runs/1/d/b.xml" in names) == (False, True)


def test_link_alone_comes_back(fleet, tree, tmp_path):
    fleet.run("true", sync=tree, collect="latest", out=tmp_path / "out")
    assert os.readlink(tmp_path / "out/latest") == "runs/1"
