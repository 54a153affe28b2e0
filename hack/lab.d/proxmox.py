"""Stands in for a Proxmox VE cluster of two nodes, in the calls that Drover makes.

It refuses parameters that Proxmox's API does not have, runs changes as tasks under locks, and words its errors as
Proxmox does. Its state is the file state.json, which a test may read, and edit between two calls.
"""

import email
import hashlib
import json
import re
import ssl
import sys
import threading
import time
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

FOLDER = Path(sys.argv[2])
TOKEN = "PVEAPIToken=drover@pve!lab=secret"
VOLUME = r"[\w.-]+:[\w.-]+(,(discard=on|ro=1|serial=[\w.-]{1,20}|size=\w+|import-from=[\w.:/-]+))*"
SETTINGS = {
    r"sockets|cores|memory": r"[1-9]\d*",
    r"name": r"[a-zA-Z0-9]([a-zA-Z0-9.-]*[a-zA-Z0-9])?",
    r"description|digest|cpu|scsihw|serial0|smbios1": r"[\s\S]*",
    r"bios": r"seabios|ovmf",
    r"boot": r"order=\w+(;\w+)*",
    r"tags": r"(\w[\w+.-]*(;|$))*",
    r"delete": r"\w+(,\w+)*",
    r"force": r"[01]",
    r"net\d+": r"(virtio|e1000|rtl8139)=(\w\w:){5}\w\w,bridge=[\w.-]+(,tag=[1-9]\d*)?(,link_down=[01])?",
    r"(scsi|virtio)\d+": VOLUME,
    r"efidisk0|tpmstate0": r"[\w.-]+:1(,(efitype=4m|pre-enrolled-keys=0|version=v2.0))*",
}
NEEDS_RESTART = ("memory", "cores", "sockets", "bios")
Fields = dict[str, str]
state: dict[str, Any] = {}
tasks: dict[str, dict[str, str]] = {}
alone = threading.Lock()


class Refusal(Exception):
    def __init__(self, status: int, phrase: str, errors: Fields | None = None) -> None:
        self.status, self.phrase, self.errors = status, phrase, errors


def transaction(work: Callable[[], Any]) -> Any:
    with alone:
        file = FOLDER / "state.json"
        state.update(
            {"vms": {}, "imports": [], "seconds": 0.05}
            | (json.loads(file.read_text()) if file.exists() else {})
        )
        before = json.dumps(state)
        try:
            return work()
        finally:
            if json.dumps(state) != before:
                (FOLDER / "state.new").write_text(json.dumps(state))
                (FOLDER / "state.new").replace(file)


def check(fields: Fields, allowed: Fields) -> None:
    for name, value in fields.items():
        pattern = next(
            (form for key, form in allowed.items() if re.fullmatch(key, name)), None
        )
        if pattern is None or not re.fullmatch(pattern, value):
            complaint = (
                "invalid format" if pattern else "property is not defined in schema"
            )
            raise Refusal(400, "Parameter verification failed.", {name: complaint})


def task(node: str, kind: str, work: Callable[[], object]) -> str:
    upid = (
        f"UPID:{node}:{time.monotonic_ns():X}:00000000:00000000:{kind}::drover@pve!lab:"
    )
    tasks[upid] = {"type": kind, "status": "running"}

    def run() -> None:
        try:
            transaction(work)
            tasks[upid] |= {"status": "stopped", "exitstatus": "OK"}
        except Refusal as refusal:
            tasks[upid] |= {"status": "stopped", "exitstatus": refusal.phrase}

    threading.Timer(state["seconds"], run).start()
    return upid


def create(node: str, kind: str, vmid: str, config: Fields) -> str:
    if vmid in state["vms"]:
        raise Refusal(
            500,
            f"unable to create VM {vmid} - VM {vmid} already exists on node '{node}'",
        )
    state["vms"][vmid] = {
        "node": node,
        "status": "stopped",
        "config": {"lock": kind},
        "pending": [],
    }
    return task(node, f"qm{kind}", lambda: state["vms"][vmid].update(config=config))


def digest(vm: dict[str, Any]) -> str:
    return hashlib.sha1(json.dumps(vm["config"], sort_keys=True).encode()).hexdigest()


def configure(vmid: str, fields: Fields) -> None:
    vm = state["vms"][vmid]
    if fields.pop("digest", digest(vm)) != digest(vm):
        raise Refusal(500, "checksum mismatch (file change by other user?)")
    is_forced = fields.pop("force", "0") == "1"
    for key in filter(None, fields.pop("delete", "").split(",")):
        value = vm["config"].pop(key)
        if key.startswith("scsi") and not is_forced:
            vm["config"][f"unused{len(vm['config'])}"] = value.split(",")[0]
    for key, value in fields.items():
        if (
            new := re.fullmatch(r"([\w.-]+):([\d.]+)(,import-from=([^,]+))?(.*)", value)
            if re.match(r"scsi\d", key)
            else None
        ):
            if new[4] and f"{vm['node']}/{new[4]}" not in state["imports"]:
                raise Refusal(
                    500, f"cannot import from '{new[4]}' - could not get size of source"
                )
            value = f"{new[1]}:vm-{vmid}-{key}{new[5]},size={4 if new[4] else round(float(new[2]) * 1024)}M"
        if (
            key in NEEDS_RESTART
            and vm["status"] == "running"
            and vm["config"].get(key) != value
        ):
            vm["pending"].append({"key": key, "pending": value})
        vm["config"][key] = value


def on_vm(call: str, node: str, vmid: str, fields: Fields) -> Any:
    vm = state["vms"].get(vmid)
    if not vm or vm["node"] != node:
        raise Refusal(
            500,
            f"Configuration file 'nodes/{node}/qemu-server/{vmid}.conf' does not exist",
        )
    if "lock" in vm["config"] and not call.startswith("GET"):
        raise Refusal(500, f"VM is locked ({vm['config']['lock']})")
    match call.split():
        case ["GET", "config"]:
            return vm["config"] | {"digest": digest(vm)}
        case ["GET", "pending"]:
            return vm["pending"]
        case ["GET", "status", "current"]:
            return {"status": vm["status"], "qmpstatus": vm["status"]}
        case ["POST", "config"]:
            check(fields, SETTINGS)
            return task(node, "qmconfig", lambda: configure(vmid, fields))
        case ["PUT", "resize"]:
            check(fields, {"disk": r"\w+", "size": r"\+?\d+(\.\d+)?[KMGT]?"})
            grown = {
                fields["disk"]: re.sub(
                    r"size=\w+", f"size={fields['size']}", vm["config"][fields["disk"]]
                )
            }
            return task(
                node, "resize", lambda: state["vms"][vmid]["config"].update(grown)
            )
        case ["POST", "clone"]:
            check(
                fields,
                {
                    "newid|full": r"\d+",
                    "storage|target|name": r"[\w.-]+",
                    "description": r"[\s\S]*",
                },
            )
            if fields.get("target", node) != node:
                raise Refusal(
                    500, f"can't clone to non-shared storage '{fields['storage']}'"
                )
            config = vm["config"] | {
                key: fields[key] for key in ("name", "description")
            }
            return create(
                node,
                "clone",
                fields["newid"],
                {k: v for k, v in config.items() if k != "template"},
            )
        case ["POST", "status", "start" | "stop" | "shutdown" as action]:
            check(fields, {"timeout|forceStop": r"\d+"} if action == "shutdown" else {})
            status = "running" if action == "start" else "stopped"
            return task(
                node,
                f"qm{action}",
                lambda: state["vms"][vmid].update(status=status, pending=[]),
            )
        case ["DELETE"]:
            check(fields, {"purge": "[01]"})
            if vm["status"] == "running":
                raise Refusal(500, f"VM {vmid} is running - destroy failed")
            return task(node, "qmdestroy", lambda: state["vms"].pop(vmid))
    raise Refusal(501, f"Method '{call}' not implemented")


def route(method: str, path: list[str], fields: Fields) -> Any:
    match [method, *path]:
        case ["GET", "cluster", "resources"]:
            nodes = [
                {
                    "type": "node",
                    "node": node,
                    "status": "online",
                    "maxmem": 9,
                    "mem": 1,
                }
                for node in ("pve1", "pve2")
            ]
            return nodes + [
                {
                    "type": "qemu",
                    "vmid": int(vmid),
                    "node": vm["node"],
                    "status": vm["status"],
                    "name": vm["config"].get("name"),
                    "template": vm["config"].get("template", 0),
                }
                for vmid, vm in state["vms"].items()
            ]
        case ["GET", "cluster", "nextid"]:
            if fields.get("vmid") in state["vms"]:
                raise Refusal(
                    400,
                    "Parameter verification failed.",
                    {"vmid": f"VM {fields['vmid']} already exists"},
                )
            return fields.get("vmid") or next(
                str(vmid) for vmid in range(100, 9999) if str(vmid) not in state["vms"]
            )
        case ["GET", "nodes", _, "tasks", upid, "status"] if upid in tasks:
            return tasks[upid]
        case ["POST", "nodes", node, "qemu"]:
            check(fields, SETTINGS | {"vmid": r"\d+"})
            if state.pop("rival", None):
                state["rival"], state["vms"][fields["vmid"]] = (
                    False,
                    {
                        "node": node,
                        "status": "running",
                        "config": {"name": "rival"},
                        "pending": [],
                    },
                )
            return create(node, "create", fields.pop("vmid"), fields)
        case [_, "nodes", node, "qemu", vmid, *rest]:
            return on_vm(" ".join([method, *rest]), node, vmid, fields)
        case ["GET", "nodes", node, "storage", _, "content"]:
            return [
                {"volid": volume.split("/", 1)[1]}
                for volume in state["imports"]
                if volume.startswith(f"{node}/")
            ]
        case ["DELETE", "nodes", node, "storage", _, "content", volume]:
            return task(
                node, "imgdel", lambda: state["imports"].remove(f"{node}/{volume}")
            )
        case [
            "POST",
            "nodes",
            node,
            "storage",
            storage,
            "upload" | "download-url" as kind,
        ]:
            check(
                fields,
                {
                    "content": "import",
                    "filename": r"[\w.+=-]+\.(raw|qcow2)",
                    "url|checksum|checksum-algorithm": r"\S+",
                },
            )
            return task(
                node,
                kind,
                lambda: state["imports"].append(
                    f"{node}/{storage}:import/{fields['filename']}"
                ),
            )
    raise Refusal(501, f"Method '{method} /{'/'.join(path)}' not implemented")


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self) -> None:
        url, body = (
            urlsplit(self.path),
            self.rfile.read(int(self.headers.get("Content-Length", 0))),
        )
        if self.headers.get_content_type() == "multipart/form-data":
            parts = email.message_from_bytes(
                f"Content-Type: {self.headers['Content-Type']}\n\n".encode() + body
            ).walk()
            named = [
                (part.get_param("name", header="Content-Disposition"), part)
                for part in parts
            ]
            fields = {
                str(name): part.get_filename() or str(part.get_payload())
                for name, part in named
                if name
            }
        else:
            fields = dict(parse_qsl(url.query or body.decode(), keep_blank_values=True))
        path = [unquote(segment) for segment in url.path.split("/")[3:]]
        try:
            if self.headers.get("Authorization") != TOKEN:
                raise Refusal(401, "authentication failure")
            status, phrase, reply = (
                200,
                "OK",
                {"data": transaction(lambda: route(self.command, path, fields))},
            )
        except Refusal as refusal:
            status, phrase, reply = (
                refusal.status,
                refusal.phrase,
                {"data": None, "errors": refusal.errors},
            )
        text = json.dumps(reply).encode()
        self.send_response(status, phrase)
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_GET = do_POST = do_PUT = do_DELETE = answer


if __name__ == "__main__":
    Handler.disable_nagle_algorithm = True
    server, tls = (
        ThreadingHTTPServer((sys.argv[1], 8006), Handler),
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    tls.load_cert_chain(FOLDER / "server.crt", FOLDER / "server.key")
    server.socket = tls.wrap_socket(
        server.socket, server_side=True, do_handshake_on_connect=False
    )
    server.serve_forever()
