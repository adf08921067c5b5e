"""Power cuts, on a disk that loses what was not flushed."""

from devices import alarm_frame
from support import wait_for

# At ten polls a second at most: the default commit_interval, and the time of one sync.
SYNC_POLLS = 30
PROMISED_POLLS = 50 + SYNC_POLLS
# Each life is longer than the promise, and ends at another point between two syncs.
LIVES = [90, 98, 112, 125, 137]


def test_five_power_cuts_in_an_outage_lose_no_more_than_promised(board, upstream):
    upstream.cut_link()
    board.run("dd if=/dev/zero of=/canary bs=4096 count=5; sync")
    lives, alarms = [], []
    for life, polls in enumerate(LIVES):
        first = board.wait_for_polls(1)
        # The gateway is ready, and reads, without a broker.
        assert board.unit("ActiveState") == "active"
        board.wait_for_polls(max(0, first + polls - SYNC_POLLS - board.meter.count))
        if life % 2:
            alarms.append(life)
            board.ems.sendall(alarm_frame(life))
        board.wait_for_polls(SYNC_POLLS)
        # This reaches the disk, and is never flushed.
        board.run(f"echo {life} | dd of=/canary bs=4096 seek={life} conv=notrunc,sync oflag=direct")
        board.cut_power()
        lives.append(range(first, board.meter.count + 1))
        board.power_on()

    upstream.restore_link()
    board.wait_for_polls(1)
    survivors = board.run("tr -d '\\0' </canary").split()
    assert len(survivors) < len(LIVES), "the disk lost no write, so these cuts prove nothing"
    promised = {number for life in lives for number in life[:-PROMISED_POLLS]}
    wait_for("what was promised", lambda: promised <= set(upstream.values("meter", "count")))
    wait_for("the alarms", lambda: set(alarms) <= set(upstream.values("ems", "alarm")))

    board.wait_for_backlog_end()
    board.wait_for_new_reading(upstream)
    arrived = set(upstream.values("meter", "count"))
    lost = [[number for number in life if number not in arrived] for life in lives]
    print(f"\ntenths of a second lost: {[len(it) for it in lost]}; at most {PROMISED_POLLS} each")
    for life, numbers in zip(lives, lost, strict=True):
        assert numbers == list(life[len(life) - len(numbers) :]), "more than a tail is missing"
