"""The commands and their options. Each imports what it needs when it runs, so that all of them start quickly."""

import math
from pathlib import Path

import click

import shmrt
from shmrt.cli.output import counted, report, say, size
from shmrt.errors import SystemLimitError

_json = click.option("--json", "wants_json", is_flag=True, help="Print JSON, for scripts.")
_container = click.option("--container", default="", help="The container that NAME is in.")
_only_container = click.option("--container", help="Show only this container.")


def _path(_context: click.Context, _parameter: click.Parameter, text: str | None) -> Path | None:
    if text == "":  # an unset shell variable, which `Path` would take for the current folder
        raise click.BadParameter("a path cannot be empty.")
    return None if text is None else Path(text)


@click.group(invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(shmrt.__version__, message="shmrt %(version)s")
@click.pass_context
def shmrt_command(context: click.Context) -> None:
    """Look at, fill and remove named shared-memory resources. To see them at work, run `shmrt demo`."""
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


@shmrt_command.command()
@click.argument("path", required=False, callback=_path)
@click.option("--workers", type=click.IntRange(1, 256), help="Worker processes.  [default: by the cores]")
@click.option("--top", type=click.IntRange(0), default=10, show_default=True, help="How many words to list.")
@_json
def demo(path: Path | None, workers: int | None, top: int, wants_json: bool) -> None:
    """Count words with processes that share one vocabulary.

    PATH is an LMDB of text records or a folder of text files, in UTF-8. The default is the source of this Python's
    standard library. A word is whatever lies between white space.
    """
    from shmrt.cli import demo

    report(demo.run(path, workers, top), wants_json=wants_json, show=demo.show)


@shmrt_command.command()
@_only_container
@_json
def ls(container: str | None, wants_json: bool) -> None:
    """List your resources."""
    from shmrt.cli import status

    report(status.of_all(container), wants_json=wants_json, show=status.show_all)


@shmrt_command.command()
@click.argument("name")
@_container
@_json
def stat(name: str, container: str, wants_json: bool) -> None:
    """Show one resource's counters, and who waits for what.

    NAME is a shared name, or a segment's name as `ls` gives it.
    """
    from shmrt.cli import status

    report(status.of_one(name, container), wants_json=wants_json, show=status.show_one)


@shmrt_command.command()
@_only_container
@click.option("--interval", type=click.FloatRange(0.05, 86400), default=1.0, show_default=True, help="In seconds.")
@click.option("--count", type=click.IntRange(1), help="Stop after this many looks.")
@_json
def top(container: str | None, interval: float, count: int | None, wants_json: bool) -> None:
    """Watch your resources, live. Press q to quit."""
    from shmrt.cli import top

    if math.isnan(interval):  # which passes click's range check
        raise click.UsageError("--interval must be a number of seconds.")
    top.watch(container, interval, count, wants_json=wants_json)


@shmrt_command.command()
@click.argument("name")
@_container
@_json
def rm(name: str, container: str, wants_json: bool) -> None:
    """Remove a resource, even one that is in use or damaged.

    NAME is a shared name, or a segment's name as `ls` gives it.
    """
    from shmrt.cli import naming

    naming.remove(name, container)
    report({"removed": 1}, wants_json=wants_json, show=lambda _: say(f"Removed {naming.quote(name, container)}."))


@shmrt_command.command()
@click.argument("container")
@_json
def reset(container: str, wants_json: bool) -> None:
    """Remove every resource in a container. The default one is ''."""
    removed = shmrt.reset(container)
    report({"removed": removed}, wants_json=wants_json, show=lambda _: say(f"Removed {counted(removed, 'resource')}."))


@shmrt_command.command()
@_json
def gc(wants_json: bool) -> None:
    """Free what killed processes left behind."""
    freed = shmrt.collect_garbage()
    report({"freed_bytes": freed}, wants_json=wants_json, show=lambda _: say(f"Freed {size(freed)}."))


@shmrt_command.command()
@_json
def doctor(wants_json: bool) -> None:
    """Check this host's set-up, and say how to mend it.

    The exit status is 1 if there is a problem, and 0 if there are only warnings.
    """
    from shmrt.cli import doctor

    findings = [finding._asdict() for finding in doctor.examine()]
    report(findings, wants_json=wants_json, show=doctor.show)
    if problems := [finding["check"] for finding in findings if finding["status"] == "problem"]:
        raise SystemLimitError(f"there is a problem with: {', '.join(problems)}.")


@shmrt_command.command()
@click.argument("name")
@click.argument("file", callback=_path)
@_container
@click.option("--key", help="The Parquet column of keys.  [default: the first of two]")
@click.option("--value", help="The Parquet column of values.  [default: the second of two]")
@click.option("--encoding", default="utf-8", show_default=True, help="A vocabulary's encoding.")
@_json
def load(
    name: str, file: Path, container: str, key: str | None, value: str | None, encoding: str, wants_json: bool
) -> None:
    """Make a named table from a file, or replace its contents.

    FILE is a saved table, a Parquet file, or a vocabulary: one token a line, whose id is its line number from 0.
    Processes that use the table see all of the old contents and then all of the new.
    """
    from shmrt.cli import loading

    facts = loading.load(name, container, file, key=key, value=value, encoding=encoding)
    report(facts, wants_json=wants_json, show=loading.show)


# With no short options, a key such as -1 or -th needs no quoting.
@shmrt_command.command(context_settings={"ignore_unknown_options": True, "help_option_names": ["--help"]})
@click.argument("name")
@click.argument("key")
@_container
@_json
def get(name: str, key: str, container: str, wants_json: bool) -> None:
    """Print the value of a key in a table.

    A vector key is written 1,2,3.
    """
    from shmrt.cli import tables

    report(tables.get(name, container, key), wants_json=wants_json, show=tables.show_value)


@shmrt_command.command()
@click.argument("name")
@click.argument("file", callback=_path)
@_container
@_json
def save(name: str, file: Path, container: str, wants_json: bool) -> None:
    """Write a table to a file that `load` reads."""
    from shmrt.cli import tables

    report(tables.save(name, container, file), wants_json=wants_json, show=tables.show_saved)


@shmrt_command.command()
@click.argument("path", callback=_path)
@click.option("--db", help="An LMDB's sub-database.")
@click.option("--samples", type=click.IntRange(0, 10_000), default=3, show_default=True, help="How many to show.")
@_json
def inspect(path: Path, db: str | None, samples: int, wants_json: bool) -> None:
    """Describe an LMDB, a TensorFlow dataset snapshot or a saved table."""
    from shmrt.cli import inspection

    report(inspection.describe(path, db, samples), wants_json=wants_json, show=inspection.show)
