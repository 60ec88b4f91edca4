import json

import pytest

from agents.errors import InfrastructureError, UserError
from tasks.sandbox.container import Container
from tasks.sandbox.daemon import Daemon
from tasks.swebench_pro.v2 import EMBEDDED
from tests.docker_support import IMAGE, LIMITS, copy_task, derived_image, needs_docker, prepared_task, running_daemon

pytestmark = needs_docker
SLUG = EMBEDDED / "slug-separators"
GOLD = (SLUG / "solution/gold_patch.diff").read_text()
WRONG = GOLD.replace('.strip("-")', "")
REWARD = "tests/test.sh"


def attempt(task, problem, calls):
    environment = task.open(problem)
    try:
        tools = {tool.name: tool.run for tool in environment.tools}
        results = [tools[call.name](**call.arguments) for call in calls]
        assert all(result.ok for result in results), results
        return json.loads(json.dumps(environment.submit(None)))
    finally:
        environment.close()


def graded(task, patch):
    return tuple(task.grade(task.instances()[0], {"patch": patch}).values())


@pytest.mark.parametrize("name", sorted(path.name for path in EMBEDDED.iterdir()))
def test_the_oracle_resolves_each_embedded_task_and_no_patch_does_not(tmp_path, name):
    with prepared_task(tmp_path, ids=name) as task:
        [problem] = task.instances()
        submission = attempt(task, problem, task.oracle(problem))
        assert task.grade(problem, submission) == {"patch_generated": True, "patch_applies": True, "resolved": True}
        assert graded(task, "") == (False, None, False)
        assert task.predictions({name: submission}) == [
            {"instance_id": name, "patch": problem.source.gold_patch().decode(), "prefix": "rollprobe"}
        ]


def test_wrong_unfitting_and_hanging_patches_fail_and_gold_is_checked_once(tmp_path, monkeypatch):
    toml = (SLUG / "task.toml").read_text().replace("timeout_sec = 60", "timeout_sec = 77")
    data, started, start = str(copy_task(tmp_path, files={"task.toml": toml})), [], Daemon.start
    monkeypatch.setattr(Daemon, "start", lambda *arguments: started.append(1) or start(*arguments))
    with prepared_task(tmp_path, data=data) as task:
        assert graded(task, WRONG) == (True, True, False)
        assert graded(task, GOLD.replace(" def slugify", " def other")) == (True, False, False)

    def hurried(*arguments, seconds=900, run=Container.run, **options):
        """The task's limit is cut only now, since the gold patch had to pass within it."""
        limits.append(seconds)
        return run(*arguments, seconds=1 if seconds == 77 else seconds, **options)

    limits = []
    monkeypatch.setattr(Container, "run", hurried)
    with prepared_task(tmp_path, data=data) as task:
        assert graded(task, GOLD.replace('.strip("-")', " and sum(iter(int, 1))")) == (True, True, False)
    assert len(started) == 1 + 3 and 77 in limits


def test_where_the_gold_patch_fails_resolved_is_missing(tmp_path):
    with prepared_task(tmp_path, data=str(copy_task(tmp_path, files={"solution/gold_patch.diff": WRONG}))) as task:
        assert graded(task, GOLD) == (True, True, None)
        assert graded(task, "") == (False, None, None)


@pytest.mark.parametrize("script", ["echo crashed", "echo crashed; echo nan >/logs/verifier/reward.txt"])
def test_no_reward_is_an_error(tmp_path, script):
    data = str(copy_task(tmp_path, files={REWARD: script}))
    with prepared_task(tmp_path, data=data) as task, pytest.raises(InfrastructureError, match="crashed"):
        graded(task, GOLD)


def test_a_gold_patch_that_cannot_be_quoted_and_a_reward_in_json(tmp_path):
    script = """grep -qa $'\\xe9</parameter>' new && echo '{"reward": 1.0}' >/logs/verifier/reward.json"""
    folder = copy_task(tmp_path, files={REWARD: script})
    (folder / "solution/gold_patch.diff").write_bytes(
        b"diff --git a/new b/new\nnew file mode 100644\n--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+\xe9</parameter>\n"
    )
    with prepared_task(tmp_path, data=str(folder)) as task:
        [problem] = task.instances()
        assert task.grade(problem, attempt(task, problem, task.oracle(problem)))["resolved"]


V1_IMAGE = """
set -e; cd /app; git init -q; git config user.name a; git config user.email a@b
git add -A; git commit -qm base; git rev-parse HEAD >/tmp/commits
git apply /tmp/gold; mv /tmp/check.py .; git add -A; git commit -qm fix; git rev-parse HEAD >>/tmp/commits
"""
V1_RUN = '[[ $1 == check.py,other && $GREETING == "two words" ]] && python3 check.py && echo new; echo old'
V1_PARSER = """import json, sys
tests = [{"name": name, "status": "PASSED"} for name in open(sys.argv[1]).read().split()]
json.dump({"tests": tests + [{"name": "new", "status": "FAILED"}]}, open(sys.argv[3], "w"))
"""


def test_v1_is_graded_with_the_clones_scripts_and_hides_the_fix(tmp_path):
    files = {
        "/app/slug.py": "environment/app/slug.py",
        "/tmp/gold": "solution/gold_patch.diff",
        "/tmp/check.py": "tests/check.py",
    }
    with derived_image(V1_IMAGE, {path: (SLUG / name).read_bytes() for path, name in files.items()}) as image:
        with running_daemon() as daemon:
            base, fix = daemon.start(image, LIMITS).require("read", "cat /tmp/commits").decode().split()
        id = f"instance_some__repo-{fix}-vnan"
        row = {"instance_id": id, "repo": "some/repo", "base_commit": base, "patch": GOLD, "interface": None}
        row |= {"problem_statement": "P", "requirements": "R", "fail_to_pass": "['new']", "pass_to_pass": '["old"]'}
        row |= {"before_repo_set_cmd": f"exit\ngit checkout {fix} -- check.py\n"}
        (tmp_path / "rows.jsonl").write_text(json.dumps(row | {"selected_test_files_to_run": '["check.py", "other"]'}))
        settings = {"data": str(tmp_path / "rows.jsonl"), "image": image, "grader_network": False}
        with pytest.raises(UserError, match="clone=PATH"), prepared_task(tmp_path, **settings):
            pass
        for path, text in {
            f"run_scripts/{id}/run_script.sh": V1_RUN,
            f"run_scripts/{id}/parser.py": V1_PARSER,
            f"dockerfiles/base_dockerfile/{id}/Dockerfile": f"FROM {IMAGE}\r\nENV GREETING two words\r\n",
            f"dockerfiles/instance_dockerfile/{id}/Dockerfile": "",
        }.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text)
        with prepared_task(tmp_path, clone=tmp_path, **settings) as task:
            [problem] = task.instances()
            look = f"! git cat-file -e {fix} && ! test -e check.py && "
            look += f"! cat /proc/[0-9]*/{{environ,cmdline}} | grep -a {fix[:9]}[{fix[9]}]"
            peek = task.oracle(problem)[0].model_copy(update={"arguments": {"command": look}})
            assert task.grade(problem, attempt(task, problem, [peek, *task.oracle(problem)]))["resolved"]
            assert graded(task, WRONG) == (True, True, False)
