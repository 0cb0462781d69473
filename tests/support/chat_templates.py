"""Imitations of the chat templates of several families."""

import tiny

VECTOR = {"builder": "vector", "size": 2, "tokens": 2}


CUE = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"


TOOLS = "{% if tools %}<|im_start|>tools {{ tools | tojson }}<|im_end|>{% endif %}"


CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
TEMPLATES = {
    "chatml": tiny.CHATML,
    # The system message and the tools move to the last question, and only while it is the last turn.
    "mistral v0.3": (
        "{{ bos_token }}{% set rules = messages[0].content if messages[0].role == 'system' %}"
        "{% set asked = messages | selectattr('role', 'equalto', 'user') | list %}"
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}"
        "{{ tools | tojson if tools and m is sameas asked[-1] }}"
        "[INST] {{ rules ~ '\n\n' if rules and loop.last }}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}{{ raise_exception('bad id') if m.tool_call_id | length != 9 }}[OUT]{{ m.content }}"
        "{% elif m.tool_calls %}" + CALLS + "</s>{% else %} {{ m.content | trim }}</s>{% endif %}{% endfor %}"
    ),
    "llama 3.2": (
        "{{ bos_token }}<|im_start|>system\n\nToday: {{ strftime_now('%d %b %Y') }}<|im_end|>" + TOOLS + ""
        "{% for m in messages %}<|im_start|>{{ m.role }}\n\n{{ m.content | trim }}" + CALLS + "<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n\n{% endif %}"
    ),
    # Only answers since the last question keep their reasoning.
    "qwen3": (
        TOOLS + "{% set at = namespace(question=0) %}"
        "{% for m in messages %}{% if m.role == 'user' %}{% set at.question = loop.index %}{% endif %}{% endfor %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}"
        "{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content %}"
        "{% set thought = (m.reasoning_content or inline or '') | trim %}"
        "{% if loop.index > at.question and (loop.last or thought) %}<think>\n{{ thought }}\n</think>\n\n{% endif %}"
        "{{ m.content.split('</think>')[-1].lstrip() }}" + CALLS + "{% else %}{{ m.content }}{% endif %}<|im_end|>\n"
        "{% endfor %}" + CUE + "{{ '<think>\n\n</think>\n\n' if add_generation_prompt and enable_thinking is false }}"
    ),
    "deepseek": tiny.CHATML.replace("m.content", "m.content.split('</think>')[-1]").replace(
        "assistant\n", "assistant\n<think>\n"
    ),
    "gemma": (
        "{{ bos_token }}{% set rules = messages[0].content ~ '\n\n' if messages[0].role == 'system' %}"
        "{% for m in messages if m.role != 'system' %}<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n"
        "{{ rules if loop.first }}{{ m.content | trim }}<end_of_turn>\n{% endfor %}"
        "{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}"
    ),
    # The last answer ends with another token than earlier ones, and only it shows its reasoning.
    "gpt-oss": (
        TOOLS + "{% for m in messages %}<|im_start|>{{ m.role }}{% if m.role == 'assistant' %}"
        "{% if m.thinking and loop.last %} analysis: {{ m.thinking }}<|im_end|><|im_start|>assistant{% endif %}"
        " final: {{ m.content }}" + CALLS + "{{ '</s>' if loop.last else '<|im_end|>' }}"
        "{% else %}: {{ m.content }}<|im_end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant{% endif %}"
    ),
    "a space after the cue": (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
    ),
}
