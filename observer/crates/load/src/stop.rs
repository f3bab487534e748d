//! Abandoning work when the run is stopped.

use std::pin::pin;

use futures_util::future::{Either, select};
use tokio::sync::watch;

use crate::LoadFailure;

/// Returns the result of `work`, or the failure that stopped the run first.
pub(super) async fn unless_stopped<T>(
    stop: &watch::Sender<Option<LoadFailure>>,
    work: impl Future<Output = T>,
) -> Result<T, LoadFailure> {
    let mut stop = stop.subscribe();
    let stopped =
        async { stop.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone()) };
    match select(pin!(stopped), pin!(work)).await {
        Either::Left((Some(failure), _)) => Err(failure),
        Either::Left((None, work)) => Ok(work.await),
        Either::Right((done, _)) => Ok(done),
    }
}
