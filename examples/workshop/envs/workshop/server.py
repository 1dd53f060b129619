"""The workshop's rules, served over MCP: `server.py PORT FOLDER`.

Every episode starts one of these, so it uses the standard library alone: importing an MCP framework would take
longer than the rest of the episode. The model reaches only the tools. The task's steps use /change, and the
verifiers /state.
"""

import json
import os
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TYPES = {"string": str, "integer": int}


def tool(name, description, **properties):
    schema = {key: {"type": kind, "description": text} for key, (kind, text) in properties.items()}
    return {
        "name": name,
        "description": description,
        "inputSchema": {"type": "object", "properties": schema, "required": list(schema)},
    }


TOOLS = {
    each["name"]: each
    for each in (
        tool("view", "Show the jobs, the bookings and the machines' outages, as JSON."),
        tool(
            "book",
            "Book a job on a machine, or move it there if it is booked already.",
            job=("string", "The job's name."),
            machine=("string", "One of the job's machines."),
            start=("integer", "The hour at which it starts."),
        ),
        tool("cancel", "Take a job off its machine.", job=("string", "The job's name.")),
    )
}


class Refused(Exception):
    """The model asked for something that the rules forbid."""


def overlap(one, other):
    return one["machine"] == other["machine"] and one["start"] < other["end"] and other["start"] < one["end"]


class Workshop:
    def __init__(self):
        self.jobs, self.bookings, self.outages = {}, {}, []

    def change(self, jobs, outages=()):
        self.jobs |= jobs
        self.outages += outages
        self.bookings = {
            job: booking
            for job, booking in self.bookings.items()
            if not any(overlap(booking, outage) for outage in outages)
        }

    def state(self):
        return {"jobs": self.jobs, "bookings": self.bookings, "outages": self.outages}

    def view(self):
        return json.dumps(self.state())

    def book(self, job, machine, start):
        if job not in self.jobs:
            raise Refused(f"There is no job {job!r}.")
        needs = self.jobs[job]
        wanted = {"machine": machine, "start": start, "end": start + needs["hours"]}
        if machine not in needs["machines"]:
            raise Refused(f"{job} runs only on: {', '.join(needs['machines'])}.")
        if start < needs["ready"] or wanted["end"] > needs["due"]:
            raise Refused(f"{job} must start at {needs['ready']} or later, and end by {needs['due']}.")
        if any(overlap(wanted, outage) for outage in self.outages):
            raise Refused(f"The {machine} is down then.")
        if clash := [other for other, booking in self.bookings.items() if other != job and overlap(wanted, booking)]:
            raise Refused(f"The {machine} is busy with {clash[0]} then.")
        self.bookings[job] = wanted
        return f"Booked {job} on the {machine} from {start} to {wanted['end']}."

    def cancel(self, job):
        if self.bookings.pop(job, None) is None:
            raise Refused(f"{job!r} is not booked.")
        return f"Cancelled {job}."

    def call(self, name, arguments):
        try:
            if name not in TOOLS:
                raise Refused(f"There is no tool {name!r}.")
            properties = TOOLS[name]["inputSchema"]["properties"]
            for key, schema in properties.items():
                if type(arguments.get(key)) is not TYPES[schema["type"]]:
                    raise Refused(f"{name} needs {key!r}, of type {schema['type']}.")
            text, failed = getattr(self, name)(**{key: arguments[key] for key in properties}), False
        except Refused as refusal:
            text, failed = str(refusal), True
        return {"content": [{"type": "text", "text": text}], "isError": failed}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    workshop = Workshop()

    def do_GET(self):
        if self.path == "/state":
            self.reply(self.workshop.state())
        else:
            self.reply(None, 405)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/change":
            self.workshop.change(**body)
            self.reply({})
        elif "id" in body:
            self.reply({"jsonrpc": "2.0", "id": body["id"], **self.answer(body["method"], body.get("params", {}))})
        else:
            self.reply(None, 202)

    def answer(self, method, params):
        match method:
            case "initialize":
                about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "workshop", "version": "1"}}
                return {"result": {"protocolVersion": params["protocolVersion"], **about}}
            case "tools/list":
                return {"result": {"tools": list(TOOLS.values())}}
            case "tools/call":
                return {"result": self.workshop.call(params["name"], params.get("arguments") or {})}
        return {"error": {"code": -32601, "message": f"unknown method {method}"}}

    def reply(self, value, status=200):
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def main(port, folder):
    """Returns once the port is open, and leaves a child to serve it."""
    os.chdir(folder)
    server = ThreadingHTTPServer(("127.0.0.1", int(port)), Handler)
    if child := os.fork():
        Path("pid").write_text(str(child))
        return
    with open("server.log", "wb") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:])
