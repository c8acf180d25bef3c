import pytest

from nimble_worker.core.errors import ModelError
from nimble_worker.prompts.chat import SYSTEM_PROMPT, Frame
from nimble_worker.prompts.chat_template import render_frame

MESSAGE = "{{ messages[-1].content }}"


def frame_of(source, images=False):
    return render_frame(source, {"bos_token": "<s>"}, "chat_template.jinja", "<image>" if images else None)


def test_what_real_templates_use_is_rendered():
    source = """{{ bos_token }}
{%- macro tag(name) %}<{{ name }}>{% endmacro %}
{% set seen = namespace(turns=0) %}
{% for turn in messages %}
    {% if turn.role == "tool" %}{% continue %}{% endif %}
    {% set seen.turns = seen.turns + 1 %}
{{ tag(turn.role) }}{% generation %}{{ turn.content | trim }}{% endgeneration %}
{% endfor %}
{% if tools is not none and tools %}{{ raise_exception("no tools") }}{% endif %}
{{ {"<é": seen.turns} | tojson }}"""
    assert frame_of(source) == Frame(f"<s><system>{SYSTEM_PROMPT}<user>", '{"<é": 2}')


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ [1, 2] | random }}", "No filter named"),
        ("{% for %}", "Expected an expression"),
        ("{{ raise_exception('no system\x1b role') }}", r"no system\\x1b role"),
        ("{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}", "recursion"),
        ("{{ 'x' * 10**5 }}", "more than 65536 characters"),
        ("{{ 'x'.ljust(400 * 2**20) | length }}", "more than 256 MiB"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "out of time"),
        ("x" * 2**18, "the limit is 262144"),
        (MESSAGE, "message once"),
    ],
    ids=lambda value: value[:24],
)
def test_a_template_that_oversteps_is_refused(source, reason):
    with pytest.raises(
        ModelError, match=f"^chat_template.jinja: the chat template cannot be used: .*{reason}"
    ):
        frame_of(source + MESSAGE)


def test_a_template_that_drops_images_is_refused():
    with pytest.raises(ModelError, match="does not write <image>"):
        frame_of("{{ messages[-1].content[-1].text }}", images=True)


def test_a_template_may_take_the_system_message_as_a_string_only():
    source = (
        "{{ 'Rules: ' + messages[0].content }}{% for part in messages[1].content %}"
        "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
    )
    assert frame_of(source, images=True) == Frame(f"Rules: {SYSTEM_PROMPT}", "")


def test_a_template_s_date_is_fixed():
    assert frame_of("{{ strftime_now('%d %b %Y') }}" + MESSAGE).opening == "26 Jul 2024"
