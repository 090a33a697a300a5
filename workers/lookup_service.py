"""A web service whose workers share one copy of a vocabulary, which can be refreshed while they answer.

shmrt load vocabulary tokens.txt
gunicorn --chdir workers --workers 4 --bind 127.0.0.1:8000 lookup_service:app
curl 'http://127.0.0.1:8000/?token=cat&token=dog'
shmrt load vocabulary newer_tokens.txt      # no restart, and no failed request
"""

import json
import os
from urllib.parse import parse_qs

import shmrt

UNKNOWN = -1

# Attaching copies nothing, so a worker starts as quickly with millions of tokens as with ten.
vocabulary = shmrt.attach("vocabulary", os.environ.get("VOCABULARY_CONTAINER", ""), readonly=True)


def app(environ, start_response):
    tokens = parse_qs(environ["QUERY_STRING"], keep_blank_values=True).get("token", [])
    ids = vocabulary.lookup(tokens, default=UNKNOWN)  # one call sees one version of the table, never a mixture
    body = json.dumps({"ids": ids.tolist(), "worker": os.getpid()}).encode()
    start_response("200 OK", [("Content-Type", "application/json"), ("Content-Length", str(len(body)))])
    return [body]
