"""Redis finds a mistyped name only when its line runs. luacheck finds those that are not fields."""

import re
from pathlib import Path

from farhand_protocol import keys, scripts
from farhand_protocol.scheduling import rules

FOLDER = Path(scripts.__file__).with_name("lua")
FILES = {path.relative_to(FOLDER): path.read_text() for path in sorted(FOLDER.rglob("*.lua"))}


def test_every_name_of_a_module_or_a_key_exists():
    text = re.sub("--.*", "", "".join(FILES.values()))
    defined = set(re.findall(r"^(?:function )?([A-Z]\w*)\.(\w+)(?:\(| = )", text, re.MULTILINE))
    defined |= {("KEY", name) for name in keys.KEY} | {("RQ", name) for name in keys.RQ}
    defined |= {("RULE", name) for name in vars(rules)}
    used = set(re.findall(r"\b([A-Z]\w*)\.(\w+)", re.sub("'.*?'", "", text)))
    assert used - defined == set()


def test_every_script_that_python_names_exists():
    python = "".join(path.read_text() for path in FOLDER.parent.rglob("*.py"))
    named = set(re.findall(r'\b_?run(?:_for_each)?(?:\(|, )\s*"([a-z_]+)"', python))
    assert named == {path.stem for path in FILES if path.parts[0] != "lib"}


def test_redis_is_given_the_files_as_they_are_written(shared):
    shared.fleet.workers()
    [library] = shared.redis.function_list(scripts.library().function, withcode=True)
    assert all(text.encode() in library[-1] for text in FILES.values())


def test_library_is_loaded_again_when_redis_has_lost_it(cluster):
    cluster.worker()
    cluster.fleet.run("true")
    cluster.redis.function_flush()
    assert cluster.fleet.run("echo hi").stdout == b"hi\n"
