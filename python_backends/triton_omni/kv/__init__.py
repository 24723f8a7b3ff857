"""How KV gets from the stage that computed it to the stages that read it. The stores import no torch."""
