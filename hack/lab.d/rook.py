"""Stands in for Rook's check of its monitors, and does only what that does.

It leaves the IDs in externalMonIDs alone, removes any other monitor that is not its
own, and publishes those in quorum. Rook's 45 s and 10 minutes are shorter here.
"""

import json
import subprocess
import time
from typing import Any

CHECK_SECONDS = 3
OUT_OF_QUORUM_SECONDS = 30
OWN = {"a", "b", "c", "d"}
KUBECTL = ["kubectl", "--namespace", "rook-ceph"]


def run(*command: str, stdin: str = "") -> str:
    return subprocess.check_output(command, input=stdin, text=True, timeout=10)


def publish(monitors: list[dict[str, Any]]) -> None:
    def addresses(monitor: dict[str, Any]) -> str:
        vector = monitor["public_addrs"]["addrvec"]
        return "[" + ",".join(f"{it['type']}:{it['addr']}" for it in vector) + "]"

    secret = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": "rook-ceph-config"},
        "stringData": {
            "mon_initial_members": ",".join(monitor["name"] for monitor in monitors),
            "mon_host": ",".join(map(addresses, monitors)),
        },
    }
    run(*KUBECTL, "apply", "--server-side", "-f", "-", stdin=json.dumps(secret))


class Rook:
    def __init__(self) -> None:
        self.out_since: dict[str, float] = {}
        self.published: list[dict[str, Any]] = []

    def check(self) -> None:
        status = json.loads(run("ceph", "quorum_status"))
        cluster = json.loads(run(*KUBECTL, "get", "cephcluster/my-cluster", "-ojson"))
        if "status" not in cluster:
            ready = ["--type=merge", "--patch", '{"status": {"phase": "Ready"}}']
            run(
                *KUBECTL,
                "patch",
                "cephcluster/my-cluster",
                "--subresource=status",
                *ready,
            )
        count = cluster["spec"]["mon"]["count"]
        listed = set(cluster["spec"]["mon"].get("externalMonIDs", []))
        monitors = status["monmap"]["mons"]
        voters = set(status["quorum_names"])

        known = [it for it in monitors if it["name"] in OWN | (listed & voters)]
        if known != self.published:
            publish(known)
            self.published = known

        members = {monitor["name"] for monitor in monitors} - listed
        now = time.monotonic()
        self.out_since = {it: self.out_since.get(it, now) for it in members - voters}
        for name in sorted(members - OWN):
            if name in voters:
                is_spare = len(voters - listed) > count
            else:
                is_spare = now - self.out_since[name] > OUT_OF_QUORUM_SECONDS
            if is_spare:
                print(f"removing {name}")
                run("ceph", "mon", "remove", name)
                return


rook = Rook()
while True:
    try:
        rook.check()
    except subprocess.SubprocessError as error:
        print(error)
    time.sleep(CHECK_SECONDS)
