"""The frameworks that agents are built on, which read errors by their words and send schemas as Pydantic writes them."""

import os
from typing import Literal

# LiteLLM would otherwise fetch its price list and other tables when it is imported.
os.environ["LITELLM_LOCAL_MODEL_COST_MAP"] = "True"
os.environ["LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS"] = "True"

import litellm
import pydantic
import pydantic_ai
import pytest
from conftest import STORY
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.openai import OpenAIProvider

litellm.telemetry = False

TOO_LONG = [{"role": "user", "content": " the" * 2000}]


@pytest.mark.parametrize("stream", [False, True])
def test_litellm_sees_that_the_context_is_exceeded(serve, stream):
    server = serve("-m", STORY, "--ctx-size", "512")
    common = {"api_key": "any", "stream": stream, "num_retries": 0}
    for ask in [
        lambda: litellm.completion(model="openai/story", api_base=f"{server.url}/v1", messages=TOO_LONG, **common),
        lambda: litellm.responses(model="openai/story", api_base=f"{server.url}/v1", input=TOO_LONG, **common),
        lambda: litellm.completion(model="anthropic/story", api_base=server.url, messages=TOO_LONG, **common),
    ]:
        with pytest.raises(litellm.ContextWindowExceededError):
            list(ask())


class Animal(pydantic.BaseModel):
    colors: set[Literal["red", "white"]] = pydantic.Field(min_length=1, max_length=2)
    is_brave: bool


@pytest.mark.parametrize("protocol", [OpenAIChatModel, OpenAIResponsesModel])
def test_pydantic_ai_returns_a_model_with_a_set(serve, protocol):
    provider = OpenAIProvider(base_url=f"{serve('-m', STORY).url}/v1", api_key="any")
    settings = {"temperature": 0, "parallel_tool_calls": False}
    agent = pydantic_ai.Agent(protocol("story", provider=provider), output_type=Animal, model_settings=settings)
    assert agent.run_sync("Describe a brave fox.").output.colors in ({"red"}, {"white"}, {"red", "white"})
