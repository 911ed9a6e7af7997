//! A mock of a model. A token is a word, and it writes one every few milliseconds.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::{Stream, StreamExt, stream};
use serde_json::{Value, json};

/// How much the model writes, unless `max_tokens` stops it.
const REPLY_TOKENS: u64 = 150;
/// What the gateway expects, if the client sets no `max_tokens`.
const TYPICAL_REPLY_TOKENS: u64 = 100;

#[derive(Clone, Copy)]
pub struct Chat {
    prompt_tokens: u64,
    max_tokens: Option<u64>,
    pub is_streamed: bool,
}

impl Chat {
    pub fn from_json(chat: &Value) -> Self {
        let messages = chat["messages"].as_array().into_iter().flatten();
        let words =
            messages.filter_map(|it| it["content"].as_str()).flat_map(str::split_whitespace);
        Self {
            prompt_tokens: words.count() as u64,
            max_tokens: chat["max_completion_tokens"].as_u64().or(chat["max_tokens"].as_u64()),
            is_streamed: chat["stream"] == true,
        }
    }

    pub fn estimate(&self) -> u64 {
        self.prompt_tokens.saturating_add(self.max_tokens.unwrap_or(TYPICAL_REPLY_TOKENS))
    }
}

/// The first chunk of a reply has no word, and each later one has one.
pub struct Chunk {
    prompt_tokens: u64,
    words_so_far: u64,
    is_last: bool,
}

impl Chunk {
    pub fn tokens_so_far(&self) -> u64 {
        self.prompt_tokens + self.words_so_far
    }

    fn text(&self) -> &'static str {
        if self.words_so_far == 0 { "" } else { "word " }
    }

    pub fn to_json(&self) -> Value {
        self.envelope("chat.completion.chunk", "delta", self.text())
    }

    fn envelope(&self, object: &str, field: &str, text: &str) -> Value {
        let usage = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.words_so_far,
            "total_tokens": self.tokens_so_far(),
        });
        let choice = json!({
            "index": 0,
            field: { "role": "assistant", "content": text },
            "finish_reason": self.is_last.then_some("stop"),
        });
        json!({
            "id": "mock", "model": "mock", "created": 0, "object": object,
            "choices": [choice], "usage": self.is_last.then_some(usage),
        })
    }
}

pub fn whole_reply(chunks: &[Chunk]) -> Option<Value> {
    let text: String = chunks.iter().map(Chunk::text).collect();
    Some(chunks.last()?.envelope("chat.completion", "message", &text))
}

#[derive(Clone, Default)]
pub struct Upstream {
    tokens_billed: Arc<AtomicU64>,
}

impl Upstream {
    /// It stops writing when the stream is dropped.
    pub fn complete(&self, chat: Chat) -> impl Stream<Item = Chunk> + use<> {
        let (bill, prompt_tokens) = (self.tokens_billed.clone(), chat.prompt_tokens);
        let words = chat.max_tokens.unwrap_or(REPLY_TOKENS).min(REPLY_TOKENS);
        let write = move |words_so_far| async move {
            if words_so_far > 0 {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
            Chunk { prompt_tokens, words_so_far, is_last: words_so_far == words }
        };
        stream::iter(0..=words).then(write).inspect(move |chunk| {
            bill.fetch_add(if chunk.words_so_far == 0 { prompt_tokens } else { 1 }, Relaxed);
        })
    }

    /// All that it has read and written, by its own count.
    pub fn tokens_billed(&self) -> u64 {
        self.tokens_billed.load(Relaxed)
    }
}
