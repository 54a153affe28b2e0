//! Costly answers about each host, kept until the question changes or they grow old.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const KEEP_A_YES: Duration = Duration::from_mins(10);
pub const KEEP_A_NO: Duration = Duration::from_secs(15);

struct Entry<T, E> {
    question: u64,
    expires: Instant,
    answer: Result<T, E>,
}

pub struct Memo<T, E>(Mutex<HashMap<String, Entry<T, E>>>);

impl<T, E> Default for Memo<T, E> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: Clone, E: Clone> Memo<T, E> {
    /// Whatever the question was.
    pub fn last(&self, host: &str) -> Option<Result<T, E>> {
        self.0.lock().get(host).map(|entry| entry.answer.clone())
    }

    pub async fn get(&self, host: &str, question: impl Hash, ask: impl Future<Output = Result<T, E>>) -> Result<T, E> {
        let question = BuildHasherDefault::<DefaultHasher>::new().hash_one(question);
        if let Some(known) = self.0.lock().get(host).filter(|it| it.question == question && it.expires > Instant::now())
        {
            return known.answer.clone();
        }
        let (answer, now) = (ask.await, Instant::now());
        let expires = now + if answer.is_ok() { KEEP_A_YES } else { KEEP_A_NO };
        let mut entries = self.0.lock();
        entries.retain(|_, entry| entry.expires > now);
        entries.insert(host.into(), Entry { question, expires, answer: answer.clone() });
        answer
    }
}
