import threading

locks, both_hold_one = [threading.Lock(), threading.Lock()], threading.Barrier(2)


def take(first, second):
    with first:
        both_hold_one.wait()
        print("armed", flush=True)
        second.acquire()


threading.Thread(target=take, args=locks).start()
take(*reversed(locks))
