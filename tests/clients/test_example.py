"""The example that embeds the library in an axum service, which `cargo test --workspace` builds."""

import subprocess
import urllib.request
from concurrent.futures import ThreadPoolExecutor

from conftest import ROOT, STORY


def test_it_streams_stories_to_several_callers():
    command = [ROOT / "target/debug/examples/axum_service", STORY, "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as service:
        try:
            url = service.stderr.readline().split()[-1]

            def story(hero):
                with urllib.request.urlopen(f"{url}/story", hero.encode(), timeout=120) as response:
                    return response.read().decode()

            with ThreadPoolExecutor() as pool:
                stories = set(pool.map(story, ["a fox", "a cat", "a dog"]))
            assert len(stories) == 3 and all(len(story.split()) > 10 for story in stories)
        finally:
            service.kill()
