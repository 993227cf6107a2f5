"""What a webhook, Slack and a mail server receive, and how floods are batched."""

import random

import pytest
from apprise.plugins.slack import NotifySlack

from tacl.config.notify import NotifyConfig
from tacl.core.notifications import Notification
from tacl.errors import TaclError
from tacl_daemon.notify.batching import Batcher
from tacl_daemon.notify.channel import Channel
from tacl_daemon.notify.wording import LONGEST_TEXT, text_of, title_of
from targets import free_port, mail_server

MARKUP = "<!channel> <@U123> @here <b>bold</b> <https://example.test|click> *stars* & more\r\nBcc: other@example.test"


def event(model="demand", kind="failed", at_s=1.8e9, detail="no such column"):
    return Notification(f"{model}-{at_s}", kind, at_s, model, detail)


def test_a_plain_webhook_gets_json_at_its_exact_address(webhook):
    path = "/hooks/a%2Fb?sig=x%2By&method=put&format=html"
    Channel(webhook.url.replace("//", "//user:p%40ss@") + path).deliver([event(detail=MARKUP)], "tacl")
    [request] = webhook.accepted
    assert (request.path, request.headers["Authorization"]) == (path, "Basic dXNlcjpwQHNz")
    assert [request.body[key] for key in ("title", "type", "namespace")] == ["tacl: demand failed", "failure", "tacl"]
    unset = dict.fromkeys(["team", "update", "request", "version", "hold"])
    fields = {"id": "demand-1800000000.0", "kind": "failed", "at_s": 1.8e9, "model": "demand", "detail": MARKUP}
    assert request.body["events"] == [fields | unset]


def test_a_webhook_can_be_given_a_header(webhook):
    Channel(webhook.url.replace("http", "json") + "/in?+Authorization=Bearer%20abc").deliver([event()], "tacl")
    assert webhook.accepted[0].headers["Authorization"] == "Bearer abc" and len(webhook.events("/in")) == 1


@pytest.mark.parametrize("status", [302, 401, 500])
def test_only_success_counts_as_delivered(webhook, status):
    webhook.status = status
    with pytest.raises(TaclError, match=str(status)):
        Channel(webhook.url).deliver([event()], "tacl")


@pytest.mark.parametrize(
    "url",
    [
        "http://sesame:sesame@127.0.0.1:{}/sesame?key=sesame",
        "mailto://sesame:sesame@127.0.0.1:{}?from=sesame@example.test&to=sesame@example.test",
        "sesame://sesame/{}",
        "http://127.0.0.1:sesame/{}",
    ],
)
def test_no_error_or_log_line_has_a_part_of_the_url(url, capfd):
    with pytest.raises(TaclError) as error:
        Channel(url.format(free_port())).deliver([event()], "tacl")
    assert "sesame" not in str(error.value) + "".join(capfd.readouterr())


@pytest.mark.parametrize("options", ["", "?format=markdown", "?blocks=yes"])
def test_slack_gets_no_mention_and_no_link(webhook, monkeypatch, options):
    monkeypatch.setattr(NotifySlack, "webhook_url", webhook.url)
    Channel(f"slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ{options}").deliver([event(detail=MARKUP)], "tacl")
    sent = str(webhook.accepted[0].body)
    assert "channel&gt;" in sent and "<" not in sent and "@here" not in sent


@pytest.mark.parametrize("options", ["", "&format=html"])
def test_mail_has_no_markup_or_header_from_users_text(options):
    with mail_server() as (port, mails):
        channel = Channel(f"mailto://127.0.0.1:{port}?from=tacl@example.test&to=ops@example.test{options}")
        channel.deliver([event("a\r\nBcc: b@example.test", "rejected", detail=MARKUP)], "tacl")
    [(recipients, mail)] = mails
    assert recipients == ["ops@example.test"] and "Bcc" not in mail
    assert mail["Subject"] == "tacl: a??Bcc??b?example.test had an update rejected"
    assert ("&lt;b&gt;bold" if options else "<b>bold</b>") in mail.get_body().get_content()
    assert mail.get_body().get_content_type() == ("text/html" if options else "text/plain")


def test_a_thousand_failures_make_one_short_message_that_counts_them_all():
    events = [event(f"model-{number}", detail="it exited with 1\n" + "x" * 900) for number in range(1000)]
    events.append(event(kind="waiting"))
    assert title_of(events, "tacl") == "tacl: 1,000 failed, 1 waiting (1,001 models)"
    text = text_of(events)
    assert len(text) < LONGEST_TEXT and text.endswith("Also waiting: demand")
    assert f"and {1000 - text.count('model-')} more" in text


def messages_for(events, until_s):
    """The times and contents of the messages, with the default settings."""
    batcher, target, waiting, messages, coming = Batcher(), NotifyConfig(), [], [], events[::-1]
    due_s = batcher.due_s(waiting, target)
    for now_s in range(until_s):
        while coming and coming[-1].at_s <= now_s:
            waiting.append(coming.pop())
            due_s = batcher.due_s(waiting, target)
        if now_s >= due_s:
            batcher.note_sent(waiting, target, now_s)
            messages.append((now_s, waiting))
            waiting, due_s = [], batcher.due_s([], target)
    return messages


def test_a_model_that_fails_each_minute_all_night_makes_a_message_an_hour():
    events = [event(at_s=60 * minute) for minute in range(8 * 60)]
    assert [at_s for at_s, _ in messages_for(events, 9 * 3600)] == [2 + 3600 * hour for hour in range(9)]


@pytest.mark.parametrize("seed", range(10))
def test_messages_are_a_minute_apart_hold_every_event_and_tell_of_new_trouble_at_once(seed):
    rng = random.Random(seed)
    times_s = sorted(rng.randrange(10_000) for _ in range(rng.choice([10, 300])))
    events = [event(rng.choice("abcdef"), rng.choice(["failed", "late", "waiting"]), at_s) for at_s in times_s]
    messages, known = messages_for(events, 14_000), set()
    assert [each for _, own in messages for each in own] == events
    for index, (sent_s, own) in enumerate(messages):
        assert index == 0 or sent_s - messages[index - 1][0] >= 60
        for each in own:
            assert sent_s - each.at_s <= (3600 if (each.kind, each.model) in known else 60)
        known |= {(each.kind, each.model) for each in own if each.kind != "waiting"}
