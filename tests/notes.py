"""A small simulator of a project's own. Tests copy this file to evals/tools.py."""

import afterrun


class Notes:
    tools = frozenset({"read_note", "write_note"})

    def recover_seed(self, history, calls, context):
        notes, seen = {}, set()
        for call in history:  # earlier turns: the last text counts
            if call.error is None:
                notes[call.arguments["title"]] = {"text": call.arguments.get("text", call.result)}
        for call in calls:  # this turn: only a first read shows what was there before
            title = call.arguments["title"]
            if call.error is None and title not in seen:
                seen.add(title)
                if call.name == "read_note":
                    notes[title] = {"text": call.result}
        return {"notes": notes} if notes else None

    def start(self, seed, context):
        self.tables = afterrun.TrackedTables(seed)

    def call(self, call):
        title = call.arguments["title"]
        if call.name == "write_note":
            if not call.arguments["text"]:
                raise afterrun.ToolError("a note cannot be empty")
            self.observe(call)
            return afterrun.Answer("Saved.")
        note = self.tables.get("notes", title)
        if note is None:
            raise afterrun.Unknown(f"the note {title} was never seen")
        return afterrun.Answer(note["text"])

    def observe(self, call):
        if call.name == "write_note" and call.error is None:
            title, text = call.arguments["title"], call.arguments["text"]
            self.tables.put(call, "notes", title, {"text": text})

    def outcome(self):
        return self.tables.outcome()


SIMULATORS = {"notes": Notes}
