"""One file for each workload: a one-line docstring, and a list named `CASES`.

Every command imports these files, so they make no data and import no framework until asked.
"""
