"""Prints the phases that Stormlog makes of a directory, and the one that it puts each sample in."""

import json
import sys

from stormlog.phases import PhaseReplayIndex
from stormlog.telemetry import load_telemetry_sessions

[session] = load_telemetry_sessions(sys.argv[1], permissive_legacy=False)
index = PhaseReplayIndex.from_events(session.events)
spans = [
    [span.rank, span.path, span.start_ns, span.end_ns, span.synthetic_end]
    for span in index.spans_for(session_id=session.summary.session_id)
]
samples = [
    [event.rank, event.timestamp_ns, found.phase_paths]
    for event in session.events
    if event.event_type in ("sample", "peak") and (found := index.resolve_for_event(event))
]
print(json.dumps({"spans": spans, "samples": samples}))
