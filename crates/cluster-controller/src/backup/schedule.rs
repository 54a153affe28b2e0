//! When the next backup is due. Pure functions.

use chrono::DateTime;
use croner::Cron;
use drover_api::clusters::backup::{BackupPhase, EtcdBackupStatus};
use drover_api::machines::READY;
use jiff::{SignedDuration, Timestamp};

use crate::context::{Result, invalid};

const FIRST_RETRY: SignedDuration = SignedDuration::from_secs(10);
const LONGEST_RETRY: SignedDuration = SignedDuration::from_mins(10);

pub fn parse(line: &str) -> Result<Cron> {
    let wrong = |why: String| invalid(format!("schedule must be a cron line such as \"0 */6 * * *\": {why}"));
    // Others read a sixth field as seconds or as the year.
    if !line.starts_with('@') && line.split_whitespace().count() != 5 {
        return Err(wrong("it has not five fields".into()));
    }
    let cron = line.parse().map_err(|error: croner::errors::CronError| wrong(error.to_string()))?;
    after(&cron, Timestamp::now()).map(|_| cron).ok_or_else(|| wrong("that day never comes".into()))
}

fn after(cron: &Cron, time: Timestamp) -> Option<Timestamp> {
    Timestamp::from_second(
        cron.find_next_occurrence(&DateTime::from_timestamp(time.as_second(), 0)?, false).ok()?.timestamp(),
    )
    .ok()
}

/// It counts from the newest attempt, so however many runs were missed, one makes up for them.
/// The first is due at once, as is one after an edit, so that a wrong login shows now and not in six hours.
pub fn next(cron: Option<&Cron>, status: &EtcdBackupStatus, is_edited: bool) -> Option<Timestamp> {
    let Some(last) = status.last_attempt_time.as_ref().map(|time| time.0) else { return Some(Timestamp::UNIX_EPOCH) };
    if is_edited {
        return Some(last);
    }
    let scheduled = cron.and_then(|cron| after(cron, last));
    if status.phase != Some(BackupPhase::Failed) {
        return scheduled;
    }
    let stored = status.conditions.get(READY).filter(|it| it.observed_generation.is_some());
    let failing = stored.map_or(FIRST_RETRY, |it| last.duration_since(it.last_transition_time.0));
    let retry = last + failing.clamp(FIRST_RETRY, LONGEST_RETRY);
    Some(scheduled.map_or(retry, |scheduled| scheduled.min(retry)))
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;

    #[test]
    fn missed_runs_are_made_up_for_once_and_a_failure_is_retried() {
        let due = |line: Option<&str>, last: &str, phase| {
            let status = EtcdBackupStatus {
                phase: Some(phase),
                last_attempt_time: Some(Time(last.parse().unwrap())),
                ..Default::default()
            };
            next(line.map(|line| parse(line).unwrap()).as_ref(), &status, false).map(|due| due.to_string())
        };
        assert_eq!(
            due(Some("0 */6 * * *"), "2027-01-09T07:12:00Z", BackupPhase::Completed).unwrap(),
            "2027-01-09T12:00:00Z"
        );
        assert_eq!(due(None, "2027-01-09T07:12:00Z", BackupPhase::Completed), None);
        assert_eq!(due(None, "2027-01-09T07:12:00Z", BackupPhase::Failed).unwrap(), "2027-01-09T07:12:10Z");
        assert!(
            ["* * * * * *", "0 0 31 2 *", "often"].iter().all(|line| parse(line).is_err()) && parse("@daily").is_ok()
        );
    }
}
