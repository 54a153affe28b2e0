"""Nova's commands, which Debian's python3-nova leaves out, and two stand-ins."""

import importlib
import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def neutron(environ: dict[str, Any], start: Callable[..., object]) -> list[bytes]:
    """Answers every request with an empty list. Nova asks even for a server with no network."""
    start("200 OK", [("Content-Type", "application/json")])
    collection = environ["PATH_INFO"].rsplit("/", 1)[1].replace("-", "_")
    return [json.dumps({collection: []}).encode()]


class Scripted:
    """Makes a fake live migration follow its server's metadata.

    It lasts for `seconds`, and for as long as the file `held_by` exists. It fails if there is a key `fail`.
    """

    aborted: frozenset[str] = frozenset()

    def get_host_ip_addr(self) -> str:
        return "127.0.0.1"

    def live_migration_abort(self, server: Any) -> None:
        self.aborted |= {server.uuid}

    def live_migration(
        self,
        context: object,
        server: Any,
        to: str,
        finish: Callable[..., None],
        roll_back: Callable[..., None],
        block_migration: bool = False,
        migrate_data: object = None,
    ) -> None:
        end = time.monotonic() + float(server.metadata.get("seconds", 0))
        hold = Path(server.metadata.get("held_by", ""))
        while (
            time.monotonic() < end or hold.is_file()
        ) and server.uuid not in self.aborted:
            time.sleep(0.1)
        if server.uuid in self.aborted:
            self.aborted -= {server.uuid}
            roll_back(context, server, to, migrate_data, migration_status="cancelled")
        elif "fail" in server.metadata:
            roll_back(context, server, to, migrate_data, migration_status="error")
        else:
            finish(context, server, to, block_migration, migrate_data)


def lingering(step: Callable[..., None]) -> Callable[..., None]:
    """Widens the moment after `step`, as a busy Nova does."""

    def slow_step(*arguments: object) -> None:
        step(*arguments)
        time.sleep(2)

    return slow_step


if __name__ == "__main__":
    name = sys.argv.pop(1)
    # It must come first, because it patches the standard library for green threads.
    command = importlib.import_module(f"nova.cmd.{name}")
    if name == "compute":
        fake = importlib.import_module("nova.virt.fake")
        bases = (Scripted, fake.FakeLiveMigrateDriver)
        vars(fake)["Scripted"] = type("Scripted", bases, {})
        module = importlib.import_module("nova.compute.resource_tracker")
        tracker = module.ResourceTracker
        # After this the record of a cold migration says confirmed, and its server does not yet.
        tracker.drop_move_claim_at_source = lingering(tracker.drop_move_claim_at_source)
    sys.exit(command.main())
