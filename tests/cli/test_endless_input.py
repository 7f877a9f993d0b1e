"""Input that never ends is refused at a limit, before it has filled the client's memory."""

import pytest

CAP = "ulimit -v 1500000"


@pytest.mark.parametrize(
    ("command", "refusal"),
    [
        ("yes | farhand session ask k -", "the limit is 1 MiB"),
        ("yes | farhand session ask k --detach - -- claude", "the limit is 1 MiB"),
        ("yes | farhand shell k -", "the limit is 1 MiB"),
        ("farhand shell k --detach - < /dev/zero", "the limit is 1 MiB"),
        ("yes | FARHAND_MAX_SPEC=100G farhand session ask k -", "the limit is 16 MiB"),
        ("yes A=1 | farhand submit --env-file /dev/stdin true", "is over 1 MiB"),
        ("yes | tr -d '\\n' | farhand map echo", "is too long"),
        ("yes | farhand map -0 echo", "is too long"),
        ("yes | tr -d '\\n' | farhand map --csv - echo", "is too long"),
    ],
)
def test_it_is_refused(cli, command, refusal):
    done = cli.shell(f"{CAP}; {command}")
    assert (done.returncode, refusal in done.stderr.decode()) == (125, True), done.stderr


def test_a_text_within_the_limit_arrives_whole(cli, key):
    text = b"echo " + b"x" * 900_000 + b" | wc -c"
    done = cli("shell", key, "-", stdin=None, input=text.decode().encode("utf-16"))
    assert done.stdout == b"900001\n"
