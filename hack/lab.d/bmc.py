"""sushy-tools' Redfish emulator, wired to the lab's hosts. The login is admin, with the password lab."""

import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

LAB = Path(os.environ["DROVER_LAB"])
HOSTS = {
    f"77000000-0000-4000-8000-00000000000{number}": f"hv{number}"
    for number in (1, 2, 3)
}
SECONDS_TO_POWER_OFF = 2


def get_power_state(_: object, uuid: str) -> str:
    """A host that has crashed still has power."""
    return "Off" if (LAB / HOSTS[uuid] / "powered-off").exists() else "On"


def power_off(host: str) -> None:
    subprocess.run([Path(__file__).parent.parent / "lab", "kill", host], check=False)
    (LAB / host / "powered-off").touch()


def set_power_state(_: object, uuid: str, state: str) -> None:
    """While the file HOST/bmc-stuck exists, it takes orders and does nothing."""
    if state == "ForceOff" and not (LAB / HOSTS[uuid] / "bmc-stuck").exists():
        threading.Timer(SECONDS_TO_POWER_OFF, power_off, [HOSTS[uuid]]).start()


if __name__ == "__main__":
    emulator: Any = importlib.import_module("sushy_tools.emulator.main")
    bcrypt: Any = importlib.import_module("bcrypt")
    emulator.fakedriver.FakeDriver.get_power_state = get_power_state
    emulator.fakedriver.FakeDriver.set_power_state = set_power_state
    users = LAB / "bmc-users"
    users.write_bytes(b"admin:" + bcrypt.hashpw(b"lab", bcrypt.gensalt(4)))
    systems = [{"uuid": uuid, "name": host, "nics": []} for uuid, host in HOSTS.items()]
    settings = {
        "FAKE_SYSTEMS": systems,
        "AUTH_FILE": str(users),
        "STATE_DIR": str(LAB / "bmc-state"),
    }
    emulator.app.configure(
        extra_config={
            f"SUSHY_EMULATOR_{name}": value for name, value in settings.items()
        }
    )
    sys.exit(emulator.main())
