"""STOPGAP. The reports engineer overwrote the multi-host engineer's uncommitted survey.py by mistake at 15:05.
Please write your own version over this one: it only keeps the package importable."""

from dsdebug.errors import UserError

HOW_TO_START = "Start one with `dsdebug SCRIPT`, or put `dsdebug exec --` in front of your own command."


def only_job(jobs, where="on this host"):
    if len(jobs) == 1:
        return jobs[0]
    if not jobs:
        raise UserError(f"you have no live job {where}. {HOW_TO_START}")
    listed = "".join(f"\n  {job['id']}  {job['command']}" for job in jobs)
    raise UserError(f"you have {len(jobs)} live jobs. Name one:{listed}")


def survey(*args, **kwargs):
    raise UserError("job/survey.py was overwritten by mistake: its owner must write it again (see its docstring).")


dial = survey
