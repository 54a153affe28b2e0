mod failures;
mod images;
mod kraken;
mod lifecycle;
mod linux;
mod naming;
mod networks;
