"""A client of the Runs pages' API, which gives their HTML as the words that a reader sees."""

import html
import json
import re
import urllib.error
import urllib.request
from urllib.parse import urlencode


def words(markup):
    body = markup.partition("<body>")[2].partition("<script")[0] or markup
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body.replace("<wbr>", ""))).split())


class Viewer:
    def __init__(self, server):
        self.url = server.url
        self.headers = {"Authorization": f"Bearer {key}"} if (key := getattr(server, "key", None)) else {}

    def get(self, path, **query):
        request = urllib.request.Request(f"{self.url}/api/runs{path}?{urlencode(query)}", None, self.headers)
        try:
            with urllib.request.urlopen(request) as response:
                return response.read().decode()
        except urllib.error.HTTPError as error:
            with error:
                raise LookupError(f"{error.code} {json.load(error)['error']['message']}") from None

    def runs(self):
        return json.loads(self.get(""))["runs"]

    def ids(self):
        """Newest first."""
        return [run["id"] for run in self.runs()]

    def overview(self, run):
        return words(json.loads(self.get(f"/{run}"))["html"])

    def find(self, run, view="rows", **query):
        return json.loads(self.get(f"/{run}/{view}", **query))

    def numbers(self, run, view="rows", **query):
        """Those of the listed rows."""
        return [int(each) for each in re.findall(r'"number">#(\d+)', self.find(run, view, **query)["html"])]

    def story(self, run, row, **query):
        return words(json.loads(self.get(f"/{run}/rows/{row}", **query))["html"])

    def report(self, run):
        return words(self.get(f"/{run}/report"))
