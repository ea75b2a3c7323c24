"""Tools and schemas, through the official OpenAI and Anthropic clients, which hold each response to their own types."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import openai
import pytest
from conftest import FOX, STORY

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
QUESTION = {"role": "user", "content": "What is the weather like in Oslo right now?"}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city."}
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20, "description": "The name of the city."}},
    "required": ["city"],
}
RESULT = '{"temperature_celsius": 17, "sky": "overcast"}'


def openai_client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.key, _strict_response_validation=True)


def by_chat(server, is_forced):
    def ask(messages, **more):
        tools = [{"type": "function", "function": WEATHER | {"parameters": CITY}}]
        chat = openai_client(server).chat.completions
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in chat.create(model="any", messages=messages, tools=tools, stream=True, **more):
            list(state.handle_chunk(chunk))
        return state.current_completion_snapshot.choices[0]

    first = ask([QUESTION], tool_choice="required" if is_forced else "auto")
    assert first.finish_reason == "tool_calls"
    [call] = first.message.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    second = ask([QUESTION, first.message.model_dump(), result], max_tokens=60)
    return call.function.name, json.loads(call.function.arguments), second.message.content


def by_responses(server, is_forced):
    def ask(items, **more):
        tools = [WEATHER | {"type": "function", "parameters": CITY, "strict": False}]
        with openai_client(server).responses.stream(model="any", input=items, tools=tools, **more) as stream:
            return [event for event in stream][-1].response

    first = ask([QUESTION], tool_choice="required" if is_forced else "auto")
    [call] = first.output
    assert (first.status, call.type) == ("completed", "function_call")
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    return call.name, json.loads(call.arguments), ask([QUESTION, call, result], max_output_tokens=60).output_text


def by_messages(server, is_forced):
    client = anthropic.Anthropic(base_url=server.url, api_key=server.key, _strict_response_validation=True)
    common = {"model": "any", "tools": [WEATHER | {"input_schema": CITY}]}

    def ask(messages, **more):
        with client.messages.stream(messages=messages, **common, **more) as stream:
            return stream.get_final_message()

    first = ask([QUESTION], tool_choice={"type": "any" if is_forced else "auto"}, max_tokens=200)
    [call] = first.content
    assert (first.stop_reason, call.type) == ("tool_use", "tool_use")
    counted = client.messages.count_tokens(messages=[QUESTION], **common).input_tokens
    assert counted == first.usage.input_tokens + first.usage.cache_read_input_tokens
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": RESULT}]}
    second = ask([QUESTION, {"role": "assistant", "content": first.content}, result], max_tokens=60)
    return call.name, call.input, second.content[0].text


PROTOCOLS = [by_chat, by_responses, by_messages]


@pytest.mark.parametrize("round_trip", PROTOCOLS)
def test_a_forced_call_makes_a_streamed_round_trip(serve, round_trip):
    name, arguments, answer = round_trip(serve("-m", STORY, key="sesame"), is_forced=True)
    jsonschema.validate(arguments, CITY)
    assert name == WEATHER["name"] and answer


def test_openais_client_goes_on_from_a_stored_custom_call(serve):
    responses = openai_client(serve("-m", STORY, key="sesame")).responses
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "go " ("north" | "south") "\\n"'}
    tools = [{"type": "custom", "name": "move", "format": grammar}]
    choice = {"type": "custom", "name": "move"}
    with responses.stream(model="any", input=FOX, tools=tools, tool_choice=choice) as stream:
        streamed = "".join(event.delta for event in stream if event.type == "response.custom_tool_call_input.delta")
        first = stream.get_final_response()
    [call] = responses.retrieve(first.id).output
    assert call.input == streamed and streamed in ("go north\n", "go south\n")

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "A river."}
    second = responses.create(model="any", previous_response_id=first.id, input=[result], max_output_tokens=5)
    items = responses.input_items.list(second.id, order="asc", limit=2)
    assert [item.type for item in items] == ["message", "custom_tool_call", "custom_tool_call_output"]
    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError, match="expired"):
        responses.create(model="any", previous_response_id=first.id, input="And then?")


def test_granite_calls_a_tool_unforced_and_uses_its_result(serve):
    server = serve("-m", GRANITE, "--ctx-size", "2048", "--max-batch", "1", "--temp", "0", key="sesame")
    for round_trip in PROTOCOLS:
        name, arguments, answer = round_trip(server, is_forced=False)
        print(f"\n{round_trip.__name__}: {name}({arguments}), and then: {answer}")
        assert (name, arguments) == (WEATHER["name"], {"city": "Oslo"}) and "17" in answer


def word(most):
    return {"type": "string", "maxLength": most}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SCHEMAS = [
    record(name=word(12), age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"enum": ["fox", "owl", 3, None, {"é": [True]}]},
    {"type": "array", "items": word(6) | {"minLength": 2}, "minItems": 2, "maxItems": 4},
    record(code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}, ok={"type": "boolean"}),
    record(day={"type": "string", "format": "date"}, id={"type": "string", "format": "uuid"}),
    record(hero={"$ref": "#/$defs/animal"}, friend={"$ref": "#/$defs/animal"})
    | {"$defs": {"animal": record(kind={"enum": ["fox", "cat"]}, name=word(8))}},
    {"anyOf": [record(error=word(10)), record(value={"type": "integer", "minimum": -5, "exclusiveMaximum": 5})]},
    {"type": "array", "prefixItems": [{"const": "é"}, {"type": ["null", "boolean"]}], "items": False, "minItems": 2},
    {"type": "object", "properties": {"title": word(20), "moral": word(20)}, "required": ["moral"]},
    record(price={"type": "integer", "minimum": 10, "maximum": 990, "multipleOf": 5}, tags=record(a=record(b=word(3)))),
]


def test_a_hundred_sampled_answers_fit_their_schemas(serve):
    chat = serve("-m", STORY).client.chat.completions

    def answer(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        response_format = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        [choice] = chat.create(
            model="any", messages=FOX, response_format=response_format, temperature=1, seed=seed, max_tokens=400
        ).choices
        assert choice.finish_reason == "stop"
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
        return choice.message.content

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(answer, range(100)))) > 60


def test_anthropics_client_lists_the_model(serve):
    client = anthropic.Anthropic(base_url=serve("-m", STORY).url, api_key="any", _strict_response_validation=True)
    assert [model.max_input_tokens for model in client.models.list()] == [4096]


def test_each_protocol_takes_a_schema(serve):
    server, schema = serve("-m", STORY, key="sesame"), SCHEMAS[0]
    text = {"format": {"type": "json_schema", "name": "answer", "schema": schema}}
    response = openai_client(server).responses.create(model="any", input=FOX, text=text)
    message = anthropic.Anthropic(base_url=server.url, api_key="sesame").messages.create(
        model="any", messages=FOX, max_tokens=200, output_config={"format": {"type": "json_schema", "schema": schema}}
    )
    for answer in response.output_text, message.content[0].text:
        jsonschema.validate(json.loads(answer), schema)
    with pytest.raises(anthropic.AuthenticationError, match="x-api-key"):
        anthropic.Anthropic(base_url=server.url, api_key="wrong").messages.create(model="a", messages=FOX, max_tokens=1)
