//! What a caller may change about a move that is under way. Pure functions.

use drover_rpc::v1::{AbortCause, Departure, Tuning};

use crate::error::{Error, Result};

pub fn tune(departure: &mut Departure, mut tuning: Tuning) -> Result<()> {
    let before = departure.tuning.unwrap_or_default();
    if tuning.post_copy && (departure.abort.is_some() || !departure.options.unwrap_or_default().allow_post_copy) {
        return Err(Error::Refused("this move may not use post-copy".into()));
    }
    if tuning.max_pause_ms != before.max_pause_ms {
        departure.pause_set_in_iteration = departure.stats.unwrap_or_default().iteration;
    }
    tuning.post_copy |= before.post_copy;
    departure.tuning = Some(tuning);
    Ok(())
}

pub fn abort(departure: &mut Departure, cause: AbortCause) -> Result<()> {
    if departure.tuning.unwrap_or_default().post_copy {
        return Err(Error::Refused("the move is in post-copy, and aborting it would lose the guest".into()));
    }
    if !departure.ended {
        departure.abort.get_or_insert(cause);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn departure(allow_post_copy: bool) -> Departure {
        let mut departure = Departure::default();
        departure.options.get_or_insert_default().allow_post_copy = allow_post_copy;
        departure
    }

    fn post_copy() -> Tuning {
        Tuning { post_copy: true, ..Tuning::default() }
    }

    #[test]
    fn post_copy_needs_consent() {
        assert!(tune(&mut departure(false), post_copy()).is_err());
    }

    #[test]
    fn post_copy_and_an_abort_exclude_each_other_in_either_order() {
        let (mut switched, mut aborted) = (departure(true), departure(true));
        tune(&mut switched, post_copy()).unwrap();
        tune(&mut switched, Tuning::default()).unwrap();
        assert!(abort(&mut switched, AbortCause::default()).is_err());
        abort(&mut aborted, AbortCause::default()).unwrap();
        assert!(tune(&mut aborted, post_copy()).is_err());
    }
}
