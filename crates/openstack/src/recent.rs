//! OpenStack sends no events, so it is polled. This lets all who poll for one thing share each answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::Result;

/// A failure is shared for this long, so that a service which is down is not asked by each waiting object in turn.
const FAILURE_KEPT: Duration = Duration::from_secs(1);

/// The last answer, and the time from which its age is counted.
pub struct Recent<T>(tokio::sync::Mutex<Option<(Instant, Result<Arc<T>>)>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(tokio::sync::Mutex::default())
    }
}

impl<T: Clone> Recent<T> {
    /// An answer to a question that was asked at most `max_age` before this call. Only then is `ask` not run.
    pub async fn get(&self, max_age: Duration, ask: impl Future<Output = Result<T>>) -> Result<Arc<T>> {
        let called = Instant::now();
        let mut last = self.0.lock().await;
        if let Some((at, answer)) = &*last
            && called.saturating_duration_since(*at) <= if answer.is_ok() { max_age } else { FAILURE_KEPT }
        {
            return answer.clone();
        }
        let asked = Instant::now();
        let answer = ask.await.map(Arc::new);
        last.insert((if answer.is_ok() { asked } else { Instant::now() }, answer)).1.clone()
    }

    /// Brings the answer up to date with something that the caller has done or learnt.
    pub async fn amend(&self, edit: impl FnOnce(&mut T)) {
        if let Some((_, Ok(answer))) = &mut *self.0.lock().await {
            edit(Arc::make_mut(answer));
        }
    }

    pub async fn forget(&self) {
        self.0.lock().await.take();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_answer_is_shared_until_it_is_too_old() {
        let (recent, long) = (Recent::default(), Duration::from_hours(1));
        let get = async |max_age, answer: u8| *recent.get(max_age, async { Ok(answer) }).await.unwrap();
        assert_eq!(tokio::join!(get(long, 1), get(long, 2)), (1, 1));
        recent.amend(|answer| *answer += 10).await;
        assert_eq!(get(long, 3).await, 11);
        tokio::time::sleep(Duration::from_millis(1)).await;
        assert_eq!(get(Duration::ZERO, 4).await, 4);
    }
}
