"""Print benchmark results as Markdown tables for the docs."""

import argparse

import pandas as pd


def format_markdown(table, corner=""):
    """Format the DataFrame `table`, with `corner` as the header of its index."""
    rows = [[corner, *table.columns], ["---"] * (1 + table.shape[1]), *table.itertuples()]
    return "".join(f"| {' | '.join(map(_format_cell, row))} |\n" for row in rows)


def _format_cell(value):
    return value if isinstance(value, str) else "" if pd.isna(value) else f"{value:.3f}"


def run_sections(*sections):
    """Print a table for each of `sections` that the command line names, or for all of them.

    A section is a function that yields (row name, row) pairs. Its command-line name omits `measure_`.
    """
    sections_by_name = {section.__name__.removeprefix("measure_"): section for section in sections}
    parser = argparse.ArgumentParser()
    parser.add_argument("sections", nargs="*", help=", ".join(sections_by_name))
    for name in parser.parse_args().sections or sections_by_name:
        section = sections_by_name[name]
        table = pd.DataFrame.from_dict(dict(section()), orient="index")
        print(f"{section.__doc__}\n\n{format_markdown(table)}", flush=True)
