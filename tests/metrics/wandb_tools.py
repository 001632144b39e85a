"""A stand-in for W&B's server, a reader of the client's files, and settings that keep it local."""

import gzip
import json
import struct
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def local_only(folder, port, **more):
    """The client's environment: no telemetry, no look at the machine, nobody's login."""
    address = f"http://127.0.0.1:{port}"
    return {
        "HOME": str(folder),
        "NETRC": str(folder / "netrc"),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "WANDB_BASE_URL": address,
        "WANDB_API_KEY": "0" * 40,
        "WANDB_MODE": "online",
        "WANDB_DIR": str(folder),
        "WANDB_ERROR_REPORTING": "false",
        "WANDB__DISABLE_STATS": "true",
        "WANDB__DISABLE_META": "true",
        "WANDB__DISABLE_MACHINE_INFO": "true",
        "WANDB__SAVE_REQUIREMENTS": "false",
        "WANDB__STATS_COREWEAVE_METADATA_BASE_URL": address,
        **more,
    }


def _records(path):
    """A .wandb file is a LevelDB log: after a header, 32 KiB blocks of typed fragments."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        length, kind = struct.unpack_from("<HB", data, at + 4)
        whole += data[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):  # A whole record, or the end of one.
            yield Record.FromString(whole)
            whole = b""


def _values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class StoredRun:
    def __init__(self, path):
        records = list(_records(path))

        def each(kind):
            return [getattr(record, kind) for record in records if record.HasField(kind)]

        self.run = each("run")[0]
        self.config = _values(self.run.config.update)
        self.rows = [_values(history.item) for history in each("history")]
        self.axes = {metric.glob_name: metric.step_metric for metric in each("metric")}
        self.exit_codes = [end.exit_code for end in each("exit")]


def stored_runs(folder, pattern="offline-run-*"):
    paths = sorted(folder.rglob(f"{pattern}/*.wandb"), key=lambda path: path.stat().st_mtime)
    return [StoredRun(path) for path in paths]


class Server(ThreadingHTTPServer):
    """Keeps one run. Like the real one, it tells a resuming client where the history ends."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.rows, self.ids, self.takes_rows = [], set(), True
        self.rewinds, self.forks = [], []  # Each a run's id and a step.
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def _bucket(self, name):
        project = {"id": "1", "name": "tests", "entity": {"id": "1", "name": "team"}}
        return {"id": "1", "name": name, "project": project, "historyLineCount": len(self.rows)}

    def answer(self, query, variables):
        if "upsertBucket" in query:
            name = variables.get("name") or next(iter(self.ids))
            config = json.loads(variables.get("config") or "{}")
            point = config.get("_wandb", {}).get("value", {}).get("branch_point")
            if point and name not in self.ids:
                self.forks.append((point["run_id"], point["step"]))
            self.ids.add(name)
            return {"upsertBucket": {"bucket": self._bucket(name)}}
        if "rewindRun" in query:
            name, step = variables["runName"], variables["metricValue"]
            self.rewinds.append((name, step))
            self.rows = [row for row in self.rows if row["_step"] <= step]
            return {"rewindRun": {"rewoundRun": self._bucket(name)}}
        if "RunResumeStatus" in query:
            bucket = self.rows and {
                "id": "1",
                "name": variables["name"],
                "historyLineCount": len(self.rows),
                "eventsLineCount": 0,
                "logLineCount": 0,
                "historyTail": json.dumps([json.dumps(self.rows[-1])]),
                "eventsTail": "[]",
                "summaryMetrics": json.dumps(self.rows[-1]),
                "config": "{}",
                "wandbConfig": '{"t": {}}',
            }
            return {"model": {"id": "1", "name": "tests", "bucket": bucket or None}}
        if "createRunFiles" in query:
            return {"createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []}}
        return {"viewer": {"id": "1", "entity": "team", "username": "user", "flags": "{}"}}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        request = json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)
        status, answer = 200, {}
        if self.path == "/graphql":
            answer = {"data": self.server.answer(request["query"], request.get("variables") or {})}
        elif self.server.takes_rows:
            history = request.get("files", {}).get("wandb-history.jsonl", {})
            self.server.rows += map(json.loads, history.get("content", []))
        else:
            status = 503
        encoded = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(encoded)))
        self.end_headers()
        self.wfile.write(encoded)

    def log_message(self, *_):
        pass
