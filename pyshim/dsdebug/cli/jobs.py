"""`dsdebug jobs`: the user's live jobs."""

import argparse
import asyncio
import contextlib
import json
import os
import select
import sys

from dsdebug.job import client
from dsdebug.job.protocol import CallError, Json

_WATCH_SECONDS = 1.0


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="dsdebug jobs", description="List your live jobs and their ranks.")
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument(
        "--watch", action="store_true", help="print a line of JSON at each change, until stdin closes"
    )
    return parser


def main(argv: list[str]) -> int:
    options = make_parser().parse_args(argv)
    if options.watch:
        _watch()
    else:
        jobs = asyncio.run(_list_jobs(with_locations=True))
        print(json.dumps(jobs, indent=2) if options.json else _as_text(jobs))
    return 0


def _watch() -> None:
    shown = None
    while True:
        if (jobs := asyncio.run(_list_jobs(with_locations=False))) != shown:
            print(json.dumps(shown := jobs), flush=True)
        if select.select([sys.stdin], [], [], _WATCH_SECONDS)[0] and not os.read(0, 4096):
            return


async def _list_jobs(*, with_locations: bool) -> list[Json]:
    return await asyncio.gather(*(_describe(host, with_locations) for host in await client.connect_all()))


async def _describe(host: client.Host, with_locations: bool) -> Json:
    pulses = {}
    if with_locations:
        with contextlib.suppress(CallError):
            pulses = {pulse["pid"]: pulse for pulse in await host.peer.call("pulses")}
    host.peer.close()
    ranks = []
    for rank in host.about["ranks"]:
        place = pulses.get(rank["pid"], {}).get("place")
        location = f"{os.path.basename(place[0])}:{place[1]}" if place else None
        shown = {key: rank[key] for key in ("rank", "pid", "state", "device", "listen")}
        ranks.append({**shown, "host": host.name, "location": location})
    return {**{key: host.about[key] for key in ("id", "command", "waiting", "debugger")}, "ranks": ranks}


def _as_text(jobs: list[Json]) -> str:
    lines = []
    for job in jobs:
        lines.append(f"{job['id']}  {job['command']}")
        if job["debugger"]:
            lines.append(f"  debugged by {job['debugger']}")
        for rank in job["ranks"]:
            port = f"port {rank['listen']}" if rank["listen"] else None
            cells = [
                rank["host"],
                f"pid {rank['pid']}",
                rank["device"],
                rank["state"],
                rank["location"],
                port,
            ]
            lines.append(f"  rank {rank['rank']:<3} " + "  ".join(filter(None, cells)))
    return "\n".join(lines) or f"No live jobs. {client.HOW_TO_START}"
