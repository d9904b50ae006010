"""Files that are loaded into a project's own test runners, to have them report each test.

They reach a runner through PYTHONPATH or NODE_OPTIONS, so they also work behind `make` or a script. They
append JSON lines to the file GUARDRAIL_REPORT: `{"begin": runner}`, then a test's `name`, `outcome`, `file`
and `detail` for each test, then `{"end": runner}` if the runner left out none. GUARDRAIL_ROOT is the
project's root, and GUARDRAIL_FILES lists the test files to run, one a line, if not all.
"""
