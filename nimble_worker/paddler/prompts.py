"""Finding the job in one of Paddler's prompt requests."""

from nimble_worker.decisions.errors import InvalidJobError
from nimble_worker.decisions.job import Job, parse_job
from nimble_worker.paddler.incoming import Conversation, Prompt, RawPrompt


def job_in(prompt: Prompt) -> Job:
    if isinstance(prompt, RawPrompt):
        return parse_job(prompt.raw_prompt)
    return parse_job(_last_user_text(prompt))


def _last_user_text(conversation: Conversation) -> str:
    for message in reversed(conversation.conversation_history):
        if message.role != "user":
            continue
        if isinstance(message.content, str):
            return message.content
        if any(part.type != "text" for part in message.content):
            raise InvalidJobError(
                ["conversation_history"], "the last user message holds an image; only text can be classified"
            )
        return "".join(part.text for part in message.content)
    raise InvalidJobError(["conversation_history"], "there is no user message to hold a job")
