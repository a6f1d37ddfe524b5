"""How changes are shown as diffs."""

from afterrun.model.diffs import Difference, OutcomeSummary, diff_lines, diff_text

OLD = "".join(f"line {number}\n" for number in range(5000))
EDIT = Difference("files.a.py.text", OLD, OLD.replace("line 2500\n", "mended\n"))


def test_a_text_is_compared_line_by_line():
    assert diff_lines(EDIT)[1:] == [
        *(" line 2498", " line 2499", "-line 2500", "+mended", " line 2501", " line 2502")
    ]
    assert str(EDIT) == 'files.a.py.text changed at line 2501 from "line 2500" to "mended"'


def test_a_lost_line_break_at_the_end_shows():
    assert diff_lines(Difference("files.a.text", "a\nb\n", "a\nb"))[-2:] == [
        *("-b", "+b (no line break at the end)")
    ]


def test_files_and_rows_make_one_bounded_diff_of_plain_text():
    created = Difference("files.new\n.txt", None, {"text": "\x1b[2J\n" + OLD}, kind="created")
    row = Difference("orders.7.status", "pending", "cancelled")
    assert diff_text(OutcomeSummary([row, created, EDIT]), max_lines=8).splitlines() == [
        *("@@ orders.7.status", '-"pending"', '+"cancelled"', "@@ files.new .txt (created)"),
        *("+\\u001b[2J", "+line 0", "+line 1", "+line 2", " … 4,997 more lines"),
        "@@ 1 more change",
    ]
