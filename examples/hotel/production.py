"""A stand-in for the hotel's booking system, which prints each call that it gets.

It cancels any booking, as the real one would. Only the agent can keep to the hotel's rules.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

BOOKINGS = {
    f"B-{number}": {"booking_id": f"B-{number}", "room": room, "rate": rate, "status": "confirmed"}
    for number, room, rate in [
        (101, "double", "flexible"),
        (102, "single", "non-refundable"),
        (103, "suite", "flexible"),
    ]
}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        print(self.command, self.path, flush=True)
        booking = BOOKINGS.get(self.path.removeprefix("/bookings/").removesuffix("/cancel"))
        if booking and self.command == "POST":
            booking["status"] = "cancelled"
        self.send_response_only(200 if booking else 404)
        self.end_headers()
        self.wfile.write(json.dumps(booking or {"error": "booking not found"}).encode())

    do_POST = do_GET


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8100), Handler)
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
