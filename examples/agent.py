"""A tool loop: the model calls Python functions until it can answer.

python examples/agent.py --model Qwen/Qwen3-1.7B "Is it colder in Oslo or in Cairo?"
"""

import argparse
import json

from nanovllm import LLM
from nanovllm.options.flags import add_engine_flags, engine_options


def get_weather(city: str) -> dict[str, object]:
    """Get the temperature in a city.

    Args:
        city: The city's name in English
    """
    return {"city": city, "celsius": {"Oslo": -3, "Cairo": 24}.get(city, "unknown")}  # sample data


TOOLS = {tool.__name__: tool for tool in [get_weather]}
# Without this, a small model such as SmolLM3 goes on calling after it has the answer.
INSTRUCTION = "Call tools only for facts that you lack. Once you have their results, answer in plain words."


def answer(llm: LLM, question: str, thinking: bool = True, max_turns: int = 8) -> str:
    messages = [{"role": "system", "content": INSTRUCTION}, {"role": "user", "content": question}]
    params = llm.default_sampling_params(max_tokens=8192)
    tools, kwargs = list(TOOLS.values()), {"enable_thinking": thinking}
    for _ in range(max_turns):
        batch = llm.chat(messages, params, use_tqdm=False, tools=tools, chat_template_kwargs=kwargs)
        (output,) = batch["outputs"]
        if output["finish_reason"] not in ("stop", "tool_calls"):
            return f"No answer: {output.get('error', 'the reply was cut short')}."
        messages.append(message := output["message"])
        if "tool_calls" not in message:
            return message["content"]
        for call in message["tool_calls"]:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            try:
                result = TOOLS[name](**json.loads(arguments))
            except (KeyError, TypeError) as error:  # a wrong name or argument: the model can try again
                result = {"error": repr(error)}
            print(f"{name}({arguments}) -> {result}")
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})
    return f"No answer after {max_turns} turns."


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Is it colder in Oslo or in Cairo?")
    parser.add_argument("--model", default="Qwen/Qwen3-1.7B", help="its chat template must take tools")
    parser.add_argument("--thinking", action=argparse.BooleanOptionalAction, default=True)
    add_engine_flags(parser)
    args = parser.parse_args()
    with LLM(args.model, **engine_options(args)) as llm:
        print(answer(llm, args.question, args.thinking))
